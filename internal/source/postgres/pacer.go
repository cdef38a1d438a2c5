package postgres

import (
	"encoding/binary"
	"sync/atomic"
	"time"

	"lockstep/internal/pg"
)

// The server sends each message by itself. A reader that is always ready turns every one into a TCP segment and a
// wake-up, which costs the server more than decoding does. If the reader pauses whenever the socket runs dry, the
// server's kernel joins messages up and a backlog is read more than twice as fast. That is worth its delay only when
// the stream is behind already.
//
// Shrinking the receive buffer gains no more, and below one segment it stalls the connection.
const (
	pause        = 10 * time.Millisecond
	behindAfter  = 10 * pause
	longAfter    = 2000 // messages in one transaction
	largeMessage = 2048 // bytes, on average: these are cheap enough to send one by one
)

// pacer turns the pauses on and off by what the stream carries.
type pacer struct {
	conn     *pg.Conn
	behind   bool
	size     int // a moving average of the messages'
	messages int // since the last transaction began
	late     int // transactions' messages since it fell behind
	// backlog is set while the stream is well behind with transactions of small messages.
	backlog atomic.Bool
}

// observe takes the body of a frame of WAL data.
func (p *pacer) observe(body []byte) {
	message := body[walDataHeader:]
	p.size += (len(message) - p.size) / 16
	if p.messages++; message[0] == tagBegin && len(message) >= 17 { // both times are by the server's clock
		sent, committed := binary.BigEndian.Uint64(body[17:]), binary.BigEndian.Uint64(message[9:])
		if p.late += p.messages; !p.behind {
			p.late = 0
		}
		p.behind, p.messages = int64(sent-committed) > behindAfter.Microseconds(), 0
		p.backlog.Store(p.late > longAfter && p.size < largeMessage)
	}
	if (p.behind || p.messages > longAfter) && p.size < largeMessage {
		p.conn.Pace(pause)
	} else {
		p.conn.Pace(0)
	}
}
