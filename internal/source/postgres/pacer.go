package postgres

import (
	"encoding/binary"
	"net"
	"os"
	"strconv"
	"time"
)

type pacer struct {
	conn, socket net.Conn
	behind       bool
	since        int // messages since the last commit
	small        bool
}

var expBuf, _ = strconv.Atoi(os.Getenv("XBUF"))
var expPause, _ = time.ParseDuration(os.Getenv("XPAUSE"))

func (p *pacer) observe(body []byte) {
	message := body[walDataHeader:]
	p.since++
	switch {
	case message[0] == tagBegin && len(message) >= 17:
		sent, committed := int64(binary.BigEndian.Uint64(body[17:])), int64(binary.BigEndian.Uint64(message[9:]))
		p.behind, p.since = sent-committed > 100_000, 0
	case p.since > 2000:
		p.behind = true
	}
}

func (p *pacer) Read(into []byte) (int, error) {
	if p.behind && expPause > 0 {
		if !p.small && expBuf > 0 {
			p.small = true
			_ = p.socket.(*net.TCPConn).SetReadBuffer(expBuf)
		}
		_ = p.conn.SetReadDeadline(time.Now().Add(50 * time.Microsecond))
		n, err := p.conn.Read(into)
		_ = p.conn.SetReadDeadline(time.Time{})
		if n > 0 || !os.IsTimeout(err) {
			return n, err
		}
		time.Sleep(expPause)
	}
	return p.conn.Read(into)
}
