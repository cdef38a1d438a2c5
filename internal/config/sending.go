package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"github.com/spf13/pflag"
)

// Sending holds the settings of a target of messages.
type Sending struct {
	Properties        map[string]string // Debezium's
	Slot, Publication string            // another tool's, to take over
	NoCopy            bool
	OnGap             string // stop or resend
}

// Given reports whether any is set.
func (s Sending) Given() bool {
	return len(s.Properties) > 0 || s.Slot+s.Publication+s.OnGap != "" || s.NoCopy
}

// ParseBytes reads a size in a target's URL.
func ParseBytes(text string) (size Bytes, err error) {
	err = size.parse(text)
	return size, err
}

var sqlName = regexp.MustCompile(`^[a-z0-9_]{1,63}$`)

// SetName stores the name of a slot or a publication.
func SetName(name *string, text string) error {
	if *name = text; !sqlName.MatchString(text) {
		return errors.New("must be up to 63 lower-case letters, digits and underscores")
	}
	return nil
}

var sendingSettings = []setting{
	{
		name: "property", list: true, pairs: true,
		usage: "set one of Debezium's properties, as `NAME=VALUE` (repeatable)",
		set: func(c *Config, text string) error {
			name, value, found := strings.Cut(text, "=")
			if !found || !propertyName.MatchString(name) {
				return errors.New("must be like decimal.handling.mode=string")
			}
			if c.Properties == nil {
				c.Properties = map[string]string{}
			}
			c.Properties[name] = value
			return nil
		},
	},
	{
		name:  "slot",
		usage: "read the replication slot `NAME`, such as a stopped Debezium's",
		set:   func(c *Config, text string) error { return SetName(&c.Slot, text) },
	},
	{
		name:  "publication",
		usage: "the publication `NAME` that goes with --slot",
		set:   func(c *Config, text string) error { return SetName(&c.Publication, text) },
	},
	{
		name: "no-copy", fallback: "false", toggle: true,
		usage: "send only changes, and no first snapshot",
		set: func(c *Config, text string) (err error) {
			if c.NoCopy, err = strconv.ParseBool(text); err != nil {
				return errors.New("must be true or false")
			}
			return nil
		},
	},
	{
		name:  "on-gap",
		usage: "`ACTION` when the slot is lost: stop (the default), or resend every table",
		set: func(c *Config, text string) error {
			if c.OnGap = text; text != "stop" && text != "resend" {
				return errors.New("must be stop or resend")
			}
			return nil
		},
	},
	{
		name:  "kafka",
		usage: "`URL` of the brokers that connectors write to (or LOCKSTEP_KAFKA)",
		set:   func(c *Config, text string) error { c.Kafka = strings.TrimSpace(text); return nil },
	},
	{
		name:  "state-dir",
		usage: "keep connectors in the folder `DIR` (default ~/.local/state/lockstep)",
		set:   func(c *Config, text string) error { c.StateDir = text; return nil },
	},
}

var propertyName = regexp.MustCompile(`^[\w.-]+$`)

// LoadAll is Load for a file that lists pipelines under the key "pipelines". Its other keys are their defaults.
func LoadAll(flags *pflag.FlagSet) (shared Config, pipelines []Config, err error) {
	file := yamlFile(configPath(flags))
	var entries []*ast.MappingValueNode
	if file != "" {
		if entries, err = file.entries(); err != nil {
			return shared, nil, err
		}
	}
	var items []ast.Node
	if i := slices.IndexFunc(entries, func(e *ast.MappingValueNode) bool { return e.Key.GetToken().Value == "pipelines" }); i >= 0 {
		list, ok := entries[i].Value.(*ast.SequenceNode)
		if !ok {
			return shared, nil, fmt.Errorf("%s: pipelines must be a list", file.at(entries[i].Key))
		}
		items, entries = list.Values, slices.Delete(entries, i, i+1)
	}
	defaults, err := file.given(entries)
	if err == nil {
		shared, err = merge(flags, nil, defaults)
	}
	if err != nil {
		return shared, nil, err
	}
	if items == nil && defaults["target"] != nil { // the file of one pipeline, as run takes it
		return shared, []Config{shared}, nil
	}
	for _, item := range items {
		mapping, ok := item.(*ast.MappingNode)
		if !ok {
			return shared, nil, fmt.Errorf("%s: a pipeline must be lines of \"key: value\"", file.at(item))
		}
		own, err := file.given(mapping.Values)
		if err != nil {
			return shared, nil, err
		}
		pipeline, err := merge(flags, own, defaults)
		if err == nil && (pipeline.Source == "" || pipeline.Target == "") {
			err = fmt.Errorf("%s: a pipeline needs a source and a target", file.at(item))
		}
		if err != nil {
			return shared, nil, err
		}
		pipelines = append(pipelines, pipeline)
	}
	return shared, pipelines, nil
}
