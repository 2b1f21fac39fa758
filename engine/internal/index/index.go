// Package index keeps, in Pebble, what the journal's commits add up to: the catalog, and a count
// of references to every stored byte. It is off the sync path, and everything in it can be rebuilt
// from the journal and the bucket, so it runs without a write-ahead log.
//
// What must hold:
//   - A byte's count is the number of catalog states, counted nodes and queued releases that point
//     to it. A node is counted while it has references, unless it lies before Applied.Uncounted.
//   - Each commit is one Pebble batch, applied only once the journal has made it durable.
//   - No update waits for the bucket. Work on a node that is only there is put off.
//
// The caller runs one update at a time. Nothing here takes an engine lock.
package index

import (
	"bytes"
	"crypto/cipher"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Keys start with one of these, and their numbers are big-endian.
const (
	appliedPrefix = 'a' //                             -> record.Applied
	statePrefix   = 's' // id                          -> record.State
	windowPrefix  = 'w' // home epoch offset           -> runs of data
	nodePrefix    = 'n' // epoch offset                -> a node's length, references and account
	queuePrefix   = 'q' // epoch offset length account -> references to release
	usagePrefix   = 'u' // account                     -> its live bytes
)

var appliedKey = []byte{appliedPrefix}

func newKey(prefix byte, numbers ...uint64) []byte {
	key := append(make([]byte, 0, 1+8*len(numbers)), prefix)
	for _, n := range numbers {
		key = binary.BigEndian.AppendUint64(key, n)
	}
	return key
}

// number returns the i-th number of a key.
func number(key []byte, i int) uint64 { return binary.BigEndian.Uint64(key[1+8*i:]) }

// addrAt returns the address that starts at a key's i-th number.
func addrAt(key []byte, i int) journal.Addr {
	return journal.Addr{Epoch: journal.Epoch(number(key, i)), Offset: int64(number(key, i+1))}
}

// Options say where an index lives and how it is bounded.
type Options struct {
	FS         vfs.FS
	Dir        string
	CacheBytes int64
	Ballast    *Ballast
	Log        *slog.Logger
	// Cipher, if set, encrypts the catalog's states. The rest of the index is addresses and counts.
	Cipher cipher.AEAD
}

// Nodes reads the trees whose references are counted.
type Nodes interface {
	Refs(node journal.Range, wait bool, child, data func(journal.Range)) error
	Forget(node journal.Addr)
}

// Index is an open index.
type Index struct {
	*database
	cipher  cipher.AEAD // may be nil
	applied atomic.Pointer[record.Applied]
	usage   usage
	queued  atomic.Bool // releases may be waiting; an update that Pebble died under may still set it
}

// Open opens or creates the index.
func Open(opts Options) (*Index, error) {
	db, err := openDatabase(opts)
	if err != nil {
		return nil, err
	}
	x := &Index{database: db, cipher: opts.Cipher}
	x.queued.Store(true)
	x.applied.Store(&record.Applied{})
	err = get(x.db, appliedKey, func(b []byte) error { return record.Decode(b, x.Applied()) })
	if err == nil {
		x.usage.bytes, err = readUsage(x.db)
	}
	if err != nil {
		return nil, errors.Join(err, x.Close())
	}
	return x, nil
}

// Applied describes the last commit that the index holds. It is empty for a new index.
func (x *Index) Applied() *record.Applied { return x.applied.Load() }

// Uncounted returns the address before which nodes have yet to be counted. It is zero once all have been counted.
func (x *Index) Uncounted() journal.Addr { return x.Applied().GetUncounted().Journal() }

// get calls use with a key's value, if the key has one.
func get(db pebble.Reader, key []byte, use func([]byte) error) error {
	value, closer, err := db.Get(key)
	if errors.Is(err, pebble.ErrNotFound) {
		return nil
	}
	if err != nil {
		return explain(err)
	}
	return errors.Join(use(value), closer.Close())
}

// errStop is what a visit function returns to end a call of each early, without an error.
var errStop = errors.New("stop the scan")

// span is a range of keys, which includes from and excludes to, with the direction in which to visit them.
type span struct {
	from, to  []byte
	backwards bool
}

func all(prefix byte) span { return span{from: []byte{prefix}, to: []byte{prefix + 1}} }

func (s span) reversed() span { return span{s.from, s.to, true} }

func each(db pebble.Reader, keys span, visit func(key, value []byte) error) error {
	if bytes.Compare(keys.from, keys.to) >= 0 {
		return nil
	}
	it, err := db.NewIter(&pebble.IterOptions{LowerBound: keys.from, UpperBound: keys.to})
	if err != nil {
		return explain(err)
	}
	first, next := it.First, it.Next
	if keys.backwards {
		first, next = it.Last, it.Prev
	}
	for first(); it.Valid() && err == nil; next() {
		err = visit(it.Key(), it.Value())
	}
	if errors.Is(err, errStop) {
		err = nil
	}
	return errors.Join(err, explain(it.Close()))
}

// ErrCorrupt marks damage to the index itself, which a rebuild cures.
var ErrCorrupt = errs.New(errs.ErrDamaged, "the index is damaged")

func explain(err error) error {
	switch {
	case err == nil:
		return nil
	case pebble.IsCorruptionError(err):
		return fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return errs.New(errs.ErrFailed, "the index failed: %w", err)
}
