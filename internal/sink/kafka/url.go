package kafka

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// Cluster is what a kafka:// URL says.
type Cluster struct {
	Prefix  string
	Brokers string

	connection  []kgo.Opt
	compression kgo.CompressionCodec
	partitions  int32 // of a new topic; -1 leaves it to the broker
	replicas    int16
	topicConfig map[string]*string
}

// Parse reads kafka://user:password@host:9092,host:9092/prefix?option=value. Its errors never quote the URL.
func Parse(target string) (*Cluster, error) {
	rest, query, _ := strings.Cut(strings.TrimPrefix(target, "kafka://"), "?")
	authority, prefix, _ := strings.Cut(rest, "/")
	at := strings.LastIndexByte(authority, '@')
	c := &Cluster{Prefix: prefix, Brokers: authority[at+1:], partitions: -1, replicas: -1, compression: kgo.SnappyCompression(), topicConfig: map[string]*string{}}
	options, err := url.ParseQuery(query)
	if err != nil || c.Brokers == "" || strings.Contains(prefix+query, "@") {
		return nil, errors.New("the target must be like kafka://user:password@host:9092/topic-prefix, with characters such as @ / ? % in the password percent-encoded")
	}
	c.connection = []kgo.Opt{kgo.SeedBrokers(strings.Split(c.Brokers, ",")...), kgo.ClientID("lockstep"), kgo.DisableClientMetrics()}
	if err := errors.Join(c.secure(options), c.authenticate(authority[:max(at, 0)], options.Get("sasl"))); err != nil {
		return nil, err
	}
	for name := range options {
		if err := c.set(name, options.Get(name)); err != nil {
			return nil, fmt.Errorf("in the target's URL: %w", err)
		}
	}
	return c, nil
}

func (c *Cluster) set(name, text string) error {
	switch setting, forTopics := strings.CutPrefix(name, "topic."); {
	case forTopics:
		c.topicConfig[setting] = &text
	case name == "partitions" || name == "replicas":
		n, err := strconv.ParseInt(text, 10, 16)
		if err != nil || n < 1 && n != -1 {
			return fmt.Errorf("%s must be a number above zero", name)
		}
		if name == "replicas" {
			c.replicas = int16(n)
		} else {
			c.partitions = int32(n)
		}
	case name == "compression":
		codec, known := map[string]kgo.CompressionCodec{"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
			"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression()}[text]
		if c.compression = codec; !known {
			return errors.New("compression must be none, gzip, snappy, lz4 or zstd")
		}
	case name != "tls" && name != "ca" && name != "cert" && name != "key" && name != "sasl":
		return errors.New("the options are tls, ca, cert, key, sasl, partitions, replicas, compression and topic.SETTING")
	}
	return nil
}

func (c *Cluster) secure(options url.Values) error {
	if given := options.Get("tls"); given != "" && given != "true" && given != "false" {
		return errors.New("tls in the target's URL must be true or false")
	}
	if options.Get("tls") != "true" && !options.Has("ca") && !options.Has("cert") && !options.Has("key") {
		return nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if options.Has("ca") {
		pem, err := os.ReadFile(options.Get("ca"))
		if config.RootCAs = x509.NewCertPool(); err != nil || !config.RootCAs.AppendCertsFromPEM(pem) {
			return errors.New("ca in the target's URL must name a file of PEM certificates")
		}
	}
	if options.Has("cert") || options.Has("key") {
		certificate, err := tls.LoadX509KeyPair(options.Get("cert"), options.Get("key"))
		if err != nil {
			return fmt.Errorf("cert and key in the target's URL must name a PEM certificate and its key: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	c.connection = append(c.connection, kgo.DialTLSConfig(config))
	return nil
}

func (c *Cluster) authenticate(credentials, mechanism string) error {
	if credentials == "" && mechanism == "" {
		return nil
	}
	user, password, _ := strings.Cut(credentials, ":")
	user, errUser := url.PathUnescape(user)
	password, errPassword := url.PathUnescape(password)
	if errUser != nil || errPassword != nil || user == "" {
		return errors.New("SASL needs user:password@ in the target's URL, percent-encoded")
	}
	switch strings.ToLower(mechanism) {
	case "plain":
		c.connection = append(c.connection, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	case "scram-sha-256":
		c.connection = append(c.connection, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()))
	case "scram-sha-512":
		c.connection = append(c.connection, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha512Mechanism()))
	default:
		return errors.New("a user in the target's URL needs ?sasl=plain, scram-sha-256 or scram-sha-512")
	}
	return nil
}
