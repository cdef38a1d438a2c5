package reconcile

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"
	"golang.org/x/time/rate"

	"lockstep/internal/change"
	"lockstep/internal/mask"
	"lockstep/internal/pg"
)

// Pipe carries one table's rows from a snapshot to a target, as COPY data that it parses only to mask.
type Pipe struct {
	Source *pg.Snapshot
	Table  *change.Table
	Text   bool // COPY's text format, not its binary one; a table with masks needs it
	// Write takes the rows, which have the table's stored columns.
	Write func(ctx context.Context, target *pg.Conn, rows io.Reader) error
	Limit *rate.Limiter // in bytes; nil for none
}

const (
	pipeBuffer = 64<<10 - 5 // what fits in one of pgconn's CopyData messages
	tidsAtOnce = 50_000
)

var (
	errSourceFailed = errors.New("the source could not be read")
	errTargetFailed = errors.New("the target refused the rows")
)

// Copy moves the rows that meet a condition. They commit together with whatever the SQL in also does.
func (p Pipe) Copy(ctx context.Context, target *pg.Conn, where, also string) error {
	query := "COPY (SELECT " + pg.ColumnList(p.Table.Stored()) + From(p.Table, where) + ") TO STDOUT"
	if !p.Text {
		query += " (FORMAT binary)"
	}
	masks, err := mask.NewRow(p.Table, p.Table.Stored())
	if err != nil {
		return err
	}
	var targetErr error
	err = p.Source.ReadTable(ctx, p.Table, func(source *pg.Conn) error {
		reader, writer := io.Pipe()
		read := make(chan error, 1)
		go func() {
			buffer := bufio.NewWriterSize(throttle{ctx, writer, p.Limit}, pipeBuffer)
			var rows io.Writer = buffer
			if p.Table.Masked() {
				rows = &masking{to: buffer, masks: masks}
			}
			_, err := source.PgConn().CopyTo(ctx, rows, query)
			if err == nil {
				err = buffer.Flush()
			}
			if read <- err; err != nil { // the target logs what it is told, and the source's words may quote a value
				err = errSourceFailed
			}
			writer.CloseWithError(err)
		}()
		targetErr = target.Atomically(ctx, func() error {
			if err := p.Write(ctx, target, reader); err != nil || also == "" {
				return err
			}
			return target.Run(ctx, also)
		})
		reader.CloseWithError(errTargetFailed)
		// Only the source's own failure may be tried again here.
		if err := <-read; err != nil && !errors.Is(err, errTargetFailed) {
			return err
		}
		if targetErr != nil {
			return errTargetFailed
		}
		return nil
	})
	if errors.Is(err, errTargetFailed) {
		return targetErr
	}
	return err
}

type throttle struct {
	ctx   context.Context
	to    io.Writer
	limit *rate.Limiter
}

func (t throttle) Write(p []byte) (written int, err error) {
	if t.limit == nil {
		return t.to.Write(p)
	}
	for piece := range slices.Chunk(p, t.limit.Burst()) {
		if err := t.limit.WaitN(t.ctx, len(piece)); err != nil {
			return written, err
		}
		n, err := t.to.Write(piece)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

// Repair makes the target's table equal to the source's, in one transaction that ends with the SQL in also. Nothing may
// have written to the table since it was compared.
func (p Pipe) Repair(ctx context.Context, target *pg.Conn, d Difference, also string) error {
	return target.Atomically(ctx, func() error {
		for tids := range slices.Chunk(d.Extra, tidsAtOnce) {
			deleted, err := target.AsOwner(ctx, d.Target.FullName(), fmt.Sprintf("DELETE FROM ONLY %s WHERE %s AND (SELECT pg_relation_filenode(%d)) = %d",
				d.Target.Quoted(), among(tids), d.Target.ID, d.Target.File))
			if err != nil {
				return err
			}
			if deleted != int64(len(tids)) {
				return fmt.Errorf("%s changed on the target while it was being repaired: %w", d.Target, pg.ErrRetry)
			}
		}
		for tids := range slices.Chunk(d.Missing, tidsAtOnce) {
			if err := p.Copy(ctx, target, among(tids), ""); err != nil {
				return err
			}
		}
		return target.Run(ctx, also)
	})
}

// among returns a condition for these rows. COPY and lockstep.run_as take no parameters.
func among(tids []pgtype.TID) string {
	items := make([]string, len(tids))
	for i, tid := range tids {
		items[i] = fmt.Sprintf(`"(%d,%d)"`, tid.BlockNumber, tid.OffsetNumber)
	}
	return "ctid = ANY ('{" + strings.Join(items, ",") + "}'::tid[])"
}
