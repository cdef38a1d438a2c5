package e2e

import (
	"bytes"
	"net"
	"strings"
	"sync"
	"testing"
)

// A Proxy stands for the network between Lockstep and one server.
type Proxy struct {
	Database *Database // as it is reached through the proxy

	mu          sync.Mutex
	thawed      sync.Cond
	circuits    map[*circuit]bool
	partitioned bool
}

type circuit struct {
	client, server *net.TCPConn
	greeting       []byte // the client's first bytes, which hold its settings
	frozen         bool
}

// Connections are told apart by a setting in their greeting.
const (
	everyConnection  = ""
	streamConnection = "replication\x00database"
	applyConnection  = "force_generic_plan"
	leaseConnection  = "lockstep lease"
)

// NewProxy listens on loopback until the test ends.
func NewProxy(t *testing.T, db *Database) *Proxy {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	server := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: db.Server.Port}
	p := &Proxy{Database: db.at(strings.Replace(db.URL, server.String(), listener.Addr().String(), 1)), circuits: map[*circuit]bool{}}
	p.thawed.L = &p.mu
	t.Cleanup(func() {
		listener.Close()
		p.Reset(everyConnection)
	})
	go func() {
		for {
			client, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			go p.join(client, server)
		}
	}()
	return p
}

// at returns the same database under another connection string.
func (db *Database) at(url string) *Database {
	other := *db
	other.URL = url
	return &other
}

func (p *Proxy) join(client *net.TCPConn, address *net.TCPAddr) {
	server, err := net.DialTCP("tcp4", nil, address)
	if err != nil {
		client.Close()
		return
	}
	p.mu.Lock()
	c := &circuit{client: client, server: server, frozen: p.partitioned}
	p.circuits[c] = true
	p.mu.Unlock()
	go p.carry(c, client, server)
	p.carry(c, server, client)
}

// carry passes on nothing while the circuit is frozen, not even its end.
func (p *Proxy) carry(c *circuit, from, to *net.TCPConn) {
	buffer := make([]byte, 32<<10)
	for err := error(nil); err == nil; {
		var n int
		n, err = from.Read(buffer)
		p.mu.Lock()
		if c.greeting == nil {
			c.greeting = bytes.Clone(buffer[:n])
		}
		for c.frozen {
			p.thawed.Wait()
		}
		p.mu.Unlock()
		if err == nil {
			_, err = to.Write(buffer[:n])
		}
	}
	from.Close()
	to.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.circuits, c)
}

func (p *Proxy) each(which string, act func(*circuit)) (count int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.thawed.Broadcast()
	for c := range p.circuits {
		if bytes.Contains(c.greeting, []byte(which)) {
			act(c)
			count++
		}
	}
	return count
}

// Reset ends connections with a TCP reset.
func (p *Proxy) Reset(which string) {
	p.each(which, func(c *circuit) {
		for _, conn := range []*net.TCPConn{c.client, c.server} {
			_ = conn.SetLinger(0) // fails only if it has ended already
			conn.Close()
		}
		c.frozen = false
	})
}

// Hang leaves connections half-open until Heal, and returns how many. New ones work.
func (p *Proxy) Hang(which string) int { return p.each(which, func(c *circuit) { c.frozen = true }) }

// Partition hangs every connection, and new ones too.
func (p *Proxy) Partition() {
	p.setPartitioned(true)
	p.Hang(everyConnection)
}

// Heal delivers all that was held back, however late.
func (p *Proxy) Heal() {
	p.setPartitioned(false)
	p.each(everyConnection, func(c *circuit) { c.frozen = false })
}

func (p *Proxy) setPartitioned(partitioned bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.partitioned = partitioned
}
