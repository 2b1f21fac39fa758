package index

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/errs"
	"github.com/coppicefs/coppice/engine/internal/journal"
)

// ledger nets changes to counts in memory, where most cancel, before they go into a batch.
type ledger struct {
	db    *pebble.DB
	nodes Nodes
	log   *slog.Logger

	changes map[journal.Range]int64
	windows map[journal.Addr]runs // as stored
	born    int                   // nodes whose count rose from zero
	pending []journal.Range       // references still to release
	live    int64                 // bytes with a count

	// spill, if set, is called when changes grows large, and empties it.
	spill func() error
}

const spillSize = 1 << 18

func (l *ledger) reset() {
	l.changes, l.windows = map[journal.Range]int64{}, map[journal.Addr]runs{}
}

func (l *ledger) add(r journal.Range, by int64) {
	if total := l.changes[r] + by; total != 0 {
		l.changes[r] = total
	} else {
		delete(l.changes, r)
	}
}

func (l *ledger) window(start journal.Addr) (runs, error) {
	if rs, ok := l.windows[start]; ok {
		return rs, nil
	}
	return readWindow(l.db, start)
}

// count returns the references to a node. A node is only ever referred to whole.
func (l *ledger) count(node journal.Range) (int64, error) {
	start := windowOf(node.Addr)
	rs, err := l.window(start)
	l.windows[start] = rs
	return rs.countAt(node.Addr) + l.changes[node], err
}

// refs counts a node's data by the given amount, and returns its children. A damaged node has
// none that anything can reach, and must not stop commits for good.
func (l *ledger) refs(node journal.Range, by int64) (children []journal.Range, err error) {
	err = l.nodes.Refs(node,
		func(child journal.Range) { children = append(children, child) },
		func(data journal.Range) { l.add(data, by) })
	if errors.Is(err, errs.ErrDamaged) {
		l.log.Error("references held by a damaged tree node are not counted", "error", err)
		return nil, nil
	}
	return children, err
}

// retain adds a reference to a node. Its first reference counts its children too.
func (l *ledger) retain(node journal.Range) error {
	if l.spill != nil && len(l.changes)+len(l.windows) > spillSize {
		if err := l.spill(); err != nil {
			return err
		}
	}
	count, err := l.count(node)
	if l.add(node, 1); err != nil || count > 0 {
		return err
	}
	l.born++
	children, err := l.refs(node, 1)
	for i := 0; i < len(children) && err == nil; i++ {
		err = l.retain(children[i])
	}
	return err
}

// release drops pending references until it has freed budget nodes. Going depth first keeps what
// is left over small.
func (l *ledger) release(budget int) error {
	for len(l.pending) > 0 && budget > 0 {
		node := l.pending[len(l.pending)-1]
		l.pending = l.pending[:len(l.pending)-1]
		count, err := l.count(node)
		if err != nil {
			return err
		}
		if l.add(node, -1); count > 1 {
			continue
		}
		children, err := l.refs(node, -1)
		if err != nil {
			return err
		}
		l.nodes.Forget(node.Addr)
		l.pending = append(l.pending, children...)
		budget--
	}
	return nil
}

// writeCounts puts the net changes into the batch.
func (l *ledger) writeCounts(batch *pebble.Batch) error {
	byWindow := map[journal.Addr]runs{}
	for r, by := range l.changes {
		for start := windowOf(r.Addr); start.Offset < r.End(); start.Offset += windowSize {
			from, to := max(r.Offset-start.Offset, 0), min(r.End()-start.Offset, windowSize)
			byWindow[start] = append(byWindow[start], run{from, to, by})
		}
	}
	for start, changes := range byWindow {
		before, err := l.window(start)
		if err != nil {
			return err
		}
		after, ok := sum(append(changes, before...))
		if !ok {
			return fmt.Errorf("%w: a count near %v fell below zero", ErrCorrupt, start)
		}
		l.live += after.liveBytes() - before.liveBytes()
		if key := addrKey(windowPrefix, start); len(after) > 0 {
			err = batch.Set(key, after.encode(), nil)
		} else {
			err = batch.Delete(key, nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func queueKey(node journal.Range) []byte {
	return binary.BigEndian.AppendUint64(addrKey(queuePrefix, node.Addr), uint64(node.Len))
}

// queue visits the stored releases, each with the number of references that it holds.
func queue(db pebble.Reader, visit func(node journal.Range, references uint64) error) error {
	return each(db, queuePrefix, func(key, value []byte) error {
		references, _ := binary.Uvarint(value)
		return visit(journal.Range{Addr: keyAddr(key), Len: int64(binary.BigEndian.Uint64(key[17:]))}, references)
	})
}

// takeQueue moves about limit stored releases to pending, and reports whether it left any.
func (l *ledger) takeQueue(batch *pebble.Batch, limit int) (more bool, err error) {
	err = queue(l.db, func(node journal.Range, references uint64) error {
		if more = len(l.pending) >= limit; more {
			return errEnough
		}
		for range references {
			l.pending = append(l.pending, node)
		}
		return batch.Delete(queueKey(node), nil)
	})
	return more, err
}

// writeQueue stores the releases that the budget did not reach. The batch must be indexed.
func (l *ledger) writeQueue(batch *pebble.Batch) error {
	for _, node := range l.pending {
		var references uint64
		err := get(batch, queueKey(node), func(b []byte) error {
			references, _ = binary.Uvarint(b)
			return nil
		})
		if err == nil {
			err = batch.Set(queueKey(node), binary.AppendUvarint(nil, references+1), nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
