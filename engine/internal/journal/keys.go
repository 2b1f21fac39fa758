package journal

import (
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"slices"
	"sort"
	"sync/atomic"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/internal/errs"
)

// An encrypted journal's files are the stream under AES-CTR, with the file offset as the counter. That keeps every byte
// in its place, so nothing above the files knows of it, and each replica has keys of its own.
//
// A key must never encrypt two different bytes at one offset. Offsets are used again after a torn tail is cut, a batch
// is erased or a backup is restored. So each of those begins a stretch with a new random key.

// Stretch is the part of the stream that one key encrypts. It lasts until the next one starts.
type Stretch struct {
	Start int64
	Key   []byte
}

// Keys are the stretches of one journal. It is safe for concurrent use, with one writer.
type Keys struct {
	save    func([]Stretch) error
	current atomic.Pointer[keyTable]
}

// keyTable has at least one stretch, and the first starts at zero.
type keyTable struct {
	stretches []Stretch
	ciphers   []cipher.Block
}

// NewKeys takes the stretches that were last saved, and the function that makes new ones durable.
func NewKeys(stretches []Stretch, save func([]Stretch) error) (*Keys, error) {
	table, err := newKeyTable(stretches)
	if err != nil {
		return nil, err
	}
	k := &Keys{save: save}
	k.current.Store(table)
	return k, nil
}

func newKeyTable(stretches []Stretch) (*keyTable, error) {
	if len(stretches) == 0 || stretches[0].Start != 0 {
		return nil, errs.New(errs.ErrDamaged, "the start of the journal has no key")
	}
	table := &keyTable{stretches: stretches}
	for _, stretch := range stretches {
		block, err := aes.NewCipher(stretch.Key)
		if err != nil {
			return nil, errs.New(errs.ErrDamaged, "a key of the journal is malformed: %w", err)
		}
		table.ciphers = append(table.ciphers, block)
	}
	return table, nil
}

// indexOf returns the index of the stretch that holds a file offset.
func (t *keyTable) indexOf(fileOffset int64) int {
	return sort.Search(len(t.stretches), func(i int) bool { return t.stretches[i].Start > fileOffset }) - 1
}

// renew durably gives the stream a new key from one file offset on, and forgets the keys that end by another.
func (k *Keys) renew(from, forgetBefore int64) error {
	last := k.current.Load()
	var stretches []Stretch
	if forgetBefore < from {
		stretches = slices.Clone(last.stretches[last.indexOf(forgetBefore) : last.indexOf(from-1)+1])
	}
	stretches = append(stretches, Stretch{Start: from, Key: frame.NewKey()})
	stretches[0].Start = 0
	next, err := newKeyTable(stretches)
	if err != nil {
		return err
	}
	if err := k.save(stretches); err != nil {
		return err
	}
	k.current.Store(next)
	return nil
}

// crypt encrypts or decrypts the bytes at a file offset. dst may be src.
func (k *Keys) crypt(dst, src []byte, fileOffset int64) {
	table := k.current.Load()
	for i := table.indexOf(fileOffset); len(src) > 0; i++ {
		n := int64(len(src))
		if i+1 < len(table.stretches) {
			n = min(n, table.stretches[i+1].Start-fileOffset)
		}
		var counter [aes.BlockSize]byte
		binary.BigEndian.PutUint64(counter[8:], uint64(fileOffset/aes.BlockSize))
		stream := cipher.NewCTR(table.ciphers[i], counter[:])
		if skipped := counter[:fileOffset%aes.BlockSize]; len(skipped) > 0 {
			stream.XORKeyStream(skipped, skipped)
		}
		stream.XORKeyStream(dst[:n], src[:n])
		dst, src, fileOffset = dst[n:], src[n:], fileOffset+n
	}
}

// renewKey must be called before a file offset is written again, or for the first time since the files were opened.
func (s *segments) renewKey(from int64, opts Options) error {
	if s.keys == nil {
		return nil
	}
	forgetBefore := s.floor.Load()
	if kept := *s.kept.Load(); len(kept) > 0 {
		forgetBefore = min(forgetBefore, kept[0])
	}
	if opts.OnlyCopy {
		forgetBefore = 0
	}
	return s.keys.renew(from, forgetBefore)
}
