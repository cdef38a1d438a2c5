package connect

import (
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"strings"

	"lockstep/internal/config"
	"lockstep/internal/debezium"
	"lockstep/internal/feed"
)

const connectorClass = "io.debezium.connector.postgresql.PostgresConnector"

// tuning are the properties that size queues, batches and retries which Lockstep does not have, or sets by itself.
// None of them changes what is sent.
var tuning = []string{
	"name", "tasks.max", "max.batch.size", "max.queue.size", "max.queue.size.in.bytes", "poll.interval.ms", "snapshot.fetch.size", "snapshot.delay.ms",
	"snapshot.lock.timeout.ms", "incremental.snapshot.chunk.size", "status.update.interval.ms", "slot.max.retries", "slot.retry.delay.ms",
	"retriable.restart.connector.wait.ms", "errors.max.retries", "errors.retry.timeout", "errors.retry.delay.max.ms", "errors.log.enable",
	"errors.log.include.messages", "database.tcpKeepAlive", "schema.refresh.mode", "topic.creation.enable", "exactly.once.support", "slot.failover",
	"producer.override.batch.size", "producer.override.linger.ms", "producer.override.buffer.memory", "producer.override.max.request.size",
	"include.schema.changes", // which Debezium's PostgreSQL connector passes over too
}

var (
	plainName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$`)
	provider  = regexp.MustCompile(`\$\{\w+:`)
)

// translate makes a pipeline from a connector's configuration, over the worker's defaults.
func (w *Worker) translate(name string, given map[string]string) (*feed.Feed, error) {
	all := map[string]string{}
	for key, value := range w.Defaults { // as in Connect, a converter that is named takes none of the worker's settings
		if side, _, found := strings.Cut(key, ".converter"); !found || given[side+".converter"] == "" {
			all[key] = value
		}
	}
	maps.Copy(all, given)
	p := debezium.NewProperties(all)
	if !plainName.MatchString(name) {
		p.Refuse("name", "must be up to 100 letters, digits, dots, dashes and underscores")
	}
	for key, value := range all {
		if provider.MatchString(value) {
			p.Refuse(key, "refers to a config provider, which Lockstep does not have")
		}
	}
	p.Ignore(tuning...)
	p.Required("connector.class")
	p.Choice("connector.class", connectorClass, "PostgresConnector")
	p.Required("plugin.name")
	for _, fixed := range [][2]string{{"plugin.name", "pgoutput"}, {"slot.drop.on.stop", "false"}, {"publish.via.partition.root", "false"}, {"errors.tolerance", "none"},
		{"event.processing.failure.handling.mode", "fail"}, {"topic.delimiter", "."}, {"header.converter", "org.apache.kafka.connect.storage.SimpleHeaderConverter"}} {
		p.Choice(fixed[0], fixed[1])
	}
	settings := config.Config{Name: name, Source: sourceOf(p), Target: w.targetOf(p), Workers: min(max(p.Number("snapshot.max.threads", 4), 1), 64)}
	if err := config.SetName(&settings.Slot, p.Text("slot.name", "debezium")); err != nil {
		p.Refuse("slot.name", err.Error())
	}
	if err := config.SetName(&settings.Publication, strings.ToLower(p.Text("publication.name", "dbz_publication"))); err != nil {
		p.Refuse("publication.name", err.Error())
	}
	mode := p.Choice("snapshot.mode", "initial", "no_data", "never", "when_needed")
	if settings.NoCopy, settings.OnGap = mode == "no_data" || mode == "never", "stop"; mode == "when_needed" {
		settings.OnGap = "resend"
	}
	connector := &feed.Connector{AutoCreate: p.Choice("publication.autocreate.mode", "all_tables", "filtered", "disabled")}
	settings.Properties = p.Unread()
	f, err := feed.New(settings, connector)
	if problems := p.Err(); problems != nil && err != nil {
		return nil, fmt.Errorf("%w; %w", problems, err)
	} else if problems != nil {
		return nil, problems
	}
	return f, err
}

func sourceOf(p *debezium.Properties) string {
	quote := strings.NewReplacer(`\`, `\\`, `'`, `\'`)
	text := fmt.Sprintf("port=%d", p.Number("database.port", 5432))
	add := func(keyword, value string) {
		if value != "" {
			text += fmt.Sprintf(" %s='%s'", keyword, quote.Replace(value))
		}
	}
	add("host", p.Required("database.hostname"))
	add("user", p.Required("database.user"))
	add("dbname", p.Required("database.dbname"))
	add("sslmode", p.Choice("database.sslmode", "prefer", "disable", "allow", "require", "verify-ca", "verify-full"))
	for _, keyword := range []string{"password", "sslrootcert", "sslcert", "sslkey", "sslpassword"} {
		add(keyword, p.Text("database."+keyword, ""))
	}
	return text
}

// targetOf adds a connector's prefix, and how it wants topics made, to the worker's URL.
func (w *Worker) targetOf(p *debezium.Properties) string {
	if w.Kafka == "" {
		p.Refuse("topic.prefix", "has no broker to go to: start lockstep serve with --kafka kafka://host:9092")
	}
	base, query, _ := strings.Cut(w.Kafka, "?")
	options, _ := url.ParseQuery(query)
	for key := range p.Unread() {
		switch setting, forTopics := strings.CutPrefix(key, "topic.creation.default."); {
		case key == "producer.override.compression.type":
			options.Set("compression", p.Choice(key, "none", "gzip", "snappy", "lz4", "zstd"))
		case !forTopics:
		case setting == "partitions":
			options.Set("partitions", fmt.Sprint(p.Number(key, -1)))
		case setting == "replication.factor":
			options.Set("replicas", fmt.Sprint(p.Number(key, -1)))
		default:
			options.Set("topic."+setting, p.Text(key, ""))
		}
	}
	return strings.TrimSuffix(base, "/") + "/" + url.PathEscape(p.Required("topic.prefix")) + "?" + options.Encode()
}

// mask stands in for a secret in every reply.
const mask = "********"

func masked(given map[string]string) map[string]string {
	shown := maps.Clone(given)
	for key := range shown {
		if debezium.Secret(key) {
			shown[key] = mask
		}
	}
	return shown
}

// unmask lets a client send back what it was shown, as long as that sends no secret to another server.
func unmask(given, earlier map[string]string) error {
	for key, value := range given {
		if value != mask {
			continue
		}
		for _, address := range []string{"database.hostname", "database.port", "database.sslmode", "key.converter.schema.registry.url", "value.converter.schema.registry.url"} {
			if earlier == nil || given[address] != earlier[address] {
				return fmt.Errorf("%s is masked, and must be given again for a new connector or another address", key)
			}
		}
		given[key] = earlier[key]
	}
	return nil
}
