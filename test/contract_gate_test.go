package e2e

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
)

// A Gate stands before a server that tests share, so that one of them can take it down.
type Gate struct {
	Address string

	mu   sync.Mutex
	up   context.Context // ends when it goes down
	down context.CancelFunc
}

// NewGate listens on loopback until the test ends.
func NewGate(t *testing.T, server string) *Gate {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	must(t, err)
	g := &Gate{Address: listener.Addr().String()}
	g.Up()
	t.Cleanup(func() { listener.Close(); g.Down() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go g.carry(client, server)
		}
	}()
	return g
}

func (g *Gate) carry(client net.Conn, address string) {
	defer client.Close()
	g.mu.Lock()
	up := g.up
	g.mu.Unlock()
	server, err := new(net.Dialer).DialContext(up, "tcp4", address)
	if err != nil {
		return
	}
	defer context.AfterFunc(up, func() { server.Close() })()
	go func() {
		_, _ = io.Copy(server, client)
		server.Close()
	}()
	_, _ = io.Copy(client, server)
}

// Down ends every connection, and each new one at once.
func (g *Gate) Down() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.down()
}

// Up lets connections through again.
func (g *Gate) Up() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.up, g.down = context.WithCancel(context.Background())
}
