package index

import (
	"encoding/binary"
	"maps"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/disk/wire"
)

// usage holds the live bytes of each account that has any. It is kept in memory too, since writers check it.
type usage struct {
	mu    sync.Mutex
	bytes map[journal.Account]int64
}

// Usage returns an account's live bytes. Its data and its nodes each count once, however many trees share them.
func (x *Index) Usage(a journal.Account) int64 {
	x.usage.mu.Lock()
	defer x.usage.mu.Unlock()
	return x.usage.bytes[a]
}

// Usage returns the live bytes of each account that has any.
func (s *Snapshot) Usage() (map[journal.Account]int64, error) { return readUsage(s.db) }

func readUsage(db pebble.Reader) (map[journal.Account]int64, error) {
	bytes := map[journal.Account]int64{}
	return bytes, each(db, all(usagePrefix), func(key, value []byte) error {
		n, _ := binary.Uvarint(value)
		bytes[journal.Account(number(key, 0))] = int64(n)
		return nil
	})
}

// commitWithUsage adds the change in each account's usage to the batch, and commits the batch.
func (u *Update) commitWithUsage() (err error) {
	totals := map[journal.Account]int64{}
	for a, by := range u.ledger.grown {
		totals[a] = by
		if !u.reset {
			totals[a] += u.x.Usage(a)
		}
		key := newKey(usagePrefix, uint64(a))
		if totals[a] == 0 {
			err = u.batch.Delete(key, nil)
		} else {
			err = u.batch.Set(key, wire.AppendSize(nil, totals[a]), nil)
		}
		if err != nil {
			return err
		}
	}
	if err := u.batch.Commit(pebble.NoSync); err != nil {
		return explain(err)
	}

	known := &u.x.usage
	known.mu.Lock()
	defer known.mu.Unlock()
	if u.reset {
		clear(known.bytes)
	}
	maps.Copy(known.bytes, totals)
	for a, total := range totals {
		if total == 0 {
			delete(known.bytes, a)
		}
	}
	return nil
}
