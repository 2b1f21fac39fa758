package index

import (
	"encoding/binary"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

func queueKey(node journal.Range) []byte {
	return newKey(queuePrefix, uint64(node.Epoch), uint64(node.Offset), uint64(node.Len), uint64(node.Account))
}

// queue visits the stored releases, each with the number of references that it holds. The newest come first, since they
// are the least likely to be only in the bucket.
func queue(db pebble.Reader, visit func(node journal.Range, references uint64) error) error {
	return each(db, all(queuePrefix).reversed(), func(key, value []byte) error {
		references, _ := binary.Uvarint(value)
		node := journal.Range{Addr: addrAt(key, 0), Len: int64(number(key, 2))}
		node.Account = journal.Account(number(key, 3))
		return visit(node, references)
	})
}

// takeQueue moves about limit stored releases to pending, and reports whether it left any.
func (l *ledger) takeQueue(batch *pebble.Batch, limit int, skip func(journal.Home) bool) (more bool, err error) {
	err = queue(l.db, func(node journal.Range, references uint64) error {
		if full := len(l.pending) >= limit; full || skip(node.Account.Home()) {
			more = true
			if full {
				return errStop
			}
			return nil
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
