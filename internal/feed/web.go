package feed

import (
	"lockstep/internal/pg"
	"lockstep/internal/sink/event"
	"lockstep/internal/sink/search"
	"lockstep/internal/sink/webhook"
	"lockstep/internal/store"
)

func searchTarget(url string, _ *pg.DB) (event.Target, error) { return search.Parse(url) }

// webhookTarget keeps the entries on the source, since a webhook cannot and this machine should not.
func webhookTarget(url string, primary *pg.DB) (event.Target, error) {
	target, err := webhook.Parse(url)
	if err == nil && primary != nil {
		target.Keep = func(owner string) (webhook.Keeper, error) { return &store.Entries{DB: *primary, Owner: owner}, nil }
	}
	return target, err
}
