package main

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
)

// openWebhook has a receiver that only counts rows, without parsing JSON, so that it takes little from the cores.
func openWebhook(context.Context, *lab) (*server, error) {
	var mu sync.Mutex
	counts := map[string]int64{}
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := make([]byte, r.ContentLength)
		if _, err := io.ReadFull(r.Body, body); err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
		mu.Lock()
		defer mu.Unlock()
		for _, event := range bytes.Split(body, []byte(`"table":"`))[1:] {
			if table, _, _ := bytes.Cut(event, []byte(`"`)); bytes.Contains(event, []byte(`"row":`)) {
				counts[r.URL.Path+"/"+string(table)]++
			}
		}
	}))
	return &server{
		logs: true,
		url:  func(name string) string { return receiver.URL + "/" + name },
		env:  []string{"LOCKSTEP_WEBHOOK_SECRET=whsec_YmVuY2htYXJr"},
		count: func(_ context.Context, name, table, _ string) (int64, error) {
			mu.Lock()
			defer mu.Unlock()
			return counts["/"+name+"/"+table], nil
		},
		close: receiver.Close,
	}, nil
}
