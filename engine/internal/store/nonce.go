package store

import (
	"crypto/rand"
	"errors"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// Each commit record ends with random bytes, which the manifest of its flush repeats. A journal that has those bytes in
// the right place holds that very commit, and not one that a clone of its server wrote there.
const (
	nonceSize  = 16
	nonceField = 15 // of record.Commit
)

// appendNonce ends an encoded commit record. The encoder itself promises no order of fields.
func appendNonce(commit []byte) []byte {
	nonce := make([]byte, nonceSize)
	_, _ = rand.Read(nonce) // Read never fails.
	return protowire.AppendBytes(protowire.AppendTag(commit, nonceField, protowire.BytesType), nonce)
}

// recordReader is a journal, or its files.
type recordReader interface {
	ReadBefore(p []byte, end journal.Position) error
}

// readNonce returns the nonce of the commit record that ends at a position. It is empty if the journal has no sound
// record there.
func readNonce(from recordReader, end journal.Position) (string, error) {
	nonce := make([]byte, nonceSize)
	err := from.ReadBefore(nonce, end)
	if errors.Is(err, errs.ErrDamaged) {
		return "", nil
	}
	return string(nonce), err
}

// compareNonce reports whether a journal has a bucket's commit record, or has some other record in its place.
// If it does neither, the journal is too short or too long trimmed, or it is damaged there.
func compareNonce(from recordReader, held packs.Contents) (same, other bool, err error) {
	nonce, err := readNonce(from, held.End)
	if err != nil || nonce == "" {
		return false, false, err
	}
	same = held.Nonce == "" || held.Nonce == nonce // Release 1 left no nonce in its manifests.
	return same, !same, nil
}
