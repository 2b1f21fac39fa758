package index

import (
	"encoding/binary"

	"github.com/cockroachdb/pebble/v2"

	"github.com/coppicefs/coppice/engine/internal/journal"
)

func queueKey(node journal.Range) []byte {
	return binary.BigEndian.AppendUint64(addrKey(queuePrefix, node.Addr), uint64(node.Len))
}

// queue visits the stored releases, each with the number of references that it holds. The newest
// come first, since they are the least likely to be cold.
func queue(db pebble.Reader, visit func(node journal.Range, references uint64) error) error {
	return each(db, all(queuePrefix).reversed(), func(key, value []byte) error {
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
