package store

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/slotfile"
	"github.com/coppicefs/coppice/internal/errs"
)

// ownerTokens is how many tokens the owner file remembers.
const ownerTokens = 16

// owner is a data directory's owner file, which says what the directory knows of its own claim to the bucket.
type owner struct {
	dir *dataDir

	mu     sync.Mutex
	stored *record.Owner // replaced, never changed
}

func readOwner(d *dataDir) (*owner, error) {
	content, err := slotfile.ReadAll(d.fs, d.ownerPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	stored, err := decodeOwner(content)
	return &owner{dir: d, stored: stored}, err
}

// decodeOwner takes a file that it cannot read for no claim at all, since a crash may have cut its first write short.
func decodeOwner(content []byte) (*record.Owner, error) {
	encoded, ok := slotfile.Decode(content)
	if !ok {
		return decodeOwnerOfFormat1(string(content)), nil
	}
	stored := &record.Owner{}
	return stored, record.Decode(encoded, stored)
}

// decodeOwnerOfFormat1 reads lines of text: the version, the tokens, whether the store is encrypted, and the bucket.
func decodeOwnerOfFormat1(text string) *record.Owner {
	lines := strings.Split(text, "\n")
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	if lines[0] != "version 1" || len(lines) <= 2+ownerTokens {
		return &record.Owner{}
	}
	tokens := slices.Clone(lines[1 : 1+ownerTokens])
	return &record.Owner{
		Tokens:    slices.DeleteFunc(tokens, func(token string) bool { return token == "" }),
		Encrypted: lines[1+ownerTokens] == "encrypted",
		Bucket:    strings.ToValidUTF8(lines[2+ownerTokens], "?"),
	}
}

func (o *owner) state() *record.Owner {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.stored
}

// update returns once a change is durable.
func (o *owner) update(change func(*record.Owner)) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	next := cmp.Or(proto.CloneOf(o.stored), &record.Owner{})
	next.Version, next.Directory = record.NewestFormat, cmp.Or(next.GetDirectory(), lineage.NewID())
	change(next)
	if proto.Equal(next, o.stored) {
		return nil
	}
	encoded, err := proto.Marshal(next)
	if err != nil {
		return fmt.Errorf("record the claim to the bucket: %w", err)
	}
	// Only the first write after an upgrade needs new space.
	err = o.dir.withSpareRoom(func() error { return slotfile.Write(o.dir.fs, o.dir.ownerPath(), encoded) })
	if err != nil {
		return errs.New(errs.ErrFailed, "record the claim to the bucket: %w", err)
	}
	o.stored = next
	return nil
}

func (o *owner) knows(token string) bool { return slices.Contains(o.state().GetTokens(), token) }

// bucket returns the name of the bucket that was last claimed, or bucketDir for the folder in the data directory.
func (o *owner) bucket() string { return o.state().GetBucket() }

func (o *owner) lineage() lineage.Lineage { return o.state().GetLineage() }

// inFolder reports whether the store has had no bucket but the folder in its data directory.
func (o *owner) inFolder() bool { return o.bucket() == "" || o.bucket() == bucketDir }

// wasInFolder reports whether that folder has held its store, and no bucket has since.
func (d *dataDir) wasInFolder() bool { return d.used && d.owner.bucket() == bucketDir }

// where names the last bucket for a message.
func (o *owner) where() string {
	if o.inFolder() {
		return o.dir.path(bucketDir)
	}
	return o.bucket()
}

// isCopy reports whether the data directory has been copied since its last claim.
func (o *owner) isCopy() bool { return o.location().IsCopyOf(o.state().GetLocation()) }

// isInPlace reports whether the data directory's last claim was made from here, since this machine last booted.
func (o *owner) isInPlace() bool { return o.location().IsUnchangedSince(o.state().GetLocation()) }

func (o *owner) location() *record.Location { return o.dir.locate(o.dir.ownerPath()) }

func newOwnerToken() string { return rand.Text() }

// draw returns a new token once the owner file has it. To make room it drops an old token, but never the current one,
// which HEAD has.
func (o *owner) draw(current string) (string, error) {
	token := newOwnerToken()
	return token, o.update(func(next *record.Owner) {
		if len(next.GetTokens()) >= ownerTokens {
			oldest := slices.IndexFunc(next.GetTokens(), func(old string) bool { return old != current })
			next.Tokens = slices.Delete(next.Tokens, oldest, oldest+1)
		}
		next.Tokens = append(next.Tokens, token)
	})
}

// beginRun records a new run of the journal, which continues the given lineage.
func (o *owner) beginRun(after lineage.Lineage, epoch uint32, start int64) error {
	return o.update(func(next *record.Owner) {
		next.Lineage = after.With(&lineage.Run{Epoch: epoch, Id: lineage.NewID(), Start: start})
	})
}

// disown records that a later server has the store. Even if that is a clone of this one, its HEAD is then no longer
// taken for this directory's own.
func (o *owner) disown() error {
	return o.update(func(next *record.Owner) { next.Tokens, next.Directory = nil, lineage.NewID() })
}
