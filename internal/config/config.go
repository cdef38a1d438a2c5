// Package config reads Lockstep's settings into one typed model. A flag beats
// the environment, which beats the YAML file, which beats the default.
//
// Errors say where a bad value is but never repeat it: a misplaced value may be
// a URL with a password.
package config

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/pflag"
)

// Config holds every setting of a pipeline.
type Config struct {
	Source, Target string // connection strings, which may hold passwords
	Primary        string // the source's primary, if Source is a standby
	Name           string
	Selection
	Conflicts  Conflicts
	Workers    int
	CopyRate   Bytes  // a second; 0 is no limit
	WALBudget  Bytes  // 0 leaves it to the source's max_slot_wal_keep_size
	Spool      string // a folder
	SpoolLimit Bytes

	BeforeFence, AfterSwitch, OnAbort string // shell commands
	MaxPause                          time.Duration

	SubscribersReady bool   // the source's other subscribers have Lockstep's tables
	Subscription     string // a built-in one to act on, in place of a pipeline
	MaxRowSize       Bytes  // for doctor
	Serving
	Sending
	Kafka, StateDir string // for serve
}

// Serving says how replication is shown over HTTP.
type Serving struct {
	Listen          string
	Token           string // a secret
	TLSCert, TLSKey string // files
	AlertWebhook    string // a URL, which may be a secret
}

// An input is one value as the user wrote it, and where.
type input struct {
	text  string
	where string // such as "--workers" or "lockstep.yaml:3: workers"
}

// Load reads and validates every setting, also those that have no flag in
// flags. Source and Target are each required if flags has a flag for it.
func Load(flags *pflag.FlagSet) (Config, error) {
	file, err := readFile(configPath(flags))
	if err != nil {
		return Config{}, err
	}
	return merge(flags, nil, file)
}

// merge puts the layers together. What a pipeline in a list has of its own beats them all.
func merge(flags *pflag.FlagSet, own, file map[string][]input) (Config, error) {
	var config Config
	for _, s := range settings {
		inputs := firstGiven(own[s.name], s.fromFlags(flags), s.fromEnvironment(), file[s.name], s.fromDefault())
		if s.required && flags.Lookup(s.name) != nil && (len(inputs) == 0 || inputs[0].text == "") {
			return Config{}, fmt.Errorf("no %s: give --%s, set %s, or name a file that has %q with -c",
				s.name, s.name, s.variable(), s.key())
		}
		for _, in := range inputs {
			if err := s.set(&config, in.text); err != nil {
				return Config{}, fmt.Errorf("%s: %w", in.where, err)
			}
		}
	}
	return config, nil
}

func firstGiven(layers ...[]input) []input {
	for _, inputs := range layers {
		if len(inputs) > 0 {
			return inputs
		}
	}
	return nil
}

func (s setting) fromEnvironment() []input {
	text := os.Getenv(s.variable())
	if s.list || text == "" {
		return nil
	}
	return []input{{text, s.variable()}}
}

func (s setting) fromDefault() []input {
	if s.fallback == "" {
		return nil
	}
	return []input{{s.fallback, "the default of --" + s.name}}
}
