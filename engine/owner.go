package engine

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	ownerVersion  = 1
	ownerFileSize = 4096
	ownerTokens   = 16
	lineWidth     = 32
)

// owner is the data directory's proof that the bucket's HEAD is its own: the token in HEAD, and any
// that a start has tried to put there since. Its file is lines of a fixed width, rewritten in place,
// so that needs no space on a full host disk, and a torn write spoils only what it was changing.
type owner struct {
	fs     vfs.FS
	path   string
	tokens [ownerTokens]string
	// bucket is the last one claimed: its name, or bucketDir.
	bucket    string
	encrypted bool
}

func readOwner(fsys vfs.FS, path string) (*owner, error) {
	o := &owner{fs: fsys, path: path}
	f, err := fsys.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return o, nil
	} else if err != nil {
		return nil, errs.New(ErrFailed, "open the store: %w", err)
	}
	b, err := io.ReadAll(f)
	if err = errors.Join(err, f.Close()); err != nil {
		return nil, errs.New(ErrFailed, "open the store: %w", err)
	}
	return o, o.decode(b)
}

// decode takes what a crash left of the first write for no proof at all.
func (o *owner) decode(b []byte) error {
	var version uint64
	lines := strings.Split(string(b), "\n")
	if _, err := fmt.Sscanf(lines[0], "version %d", &version); err == nil && version > 0 && len(lines) > 2+ownerTokens {
		for i := range o.tokens {
			o.tokens[i] = strings.TrimSpace(lines[1+i])
		}
		o.encrypted, o.bucket = strings.TrimSpace(lines[1+ownerTokens]) == "encrypted", strings.TrimSpace(lines[2+ownerTokens])
		return errs.Version(o.path, version, ownerVersion)
	}
	return nil
}

func (o *owner) write() error {
	b := fmt.Appendf(nil, "version %d\n", ownerVersion)
	for _, line := range append(o.tokens[:], map[bool]string{true: "encrypted"}[o.encrypted]) {
		b = fmt.Appendf(b, "%-*s\n", lineWidth, line)
	}
	b = fmt.Appendf(b, "%-*s", ownerFileSize, o.bucket)[:ownerFileSize-1]
	f, err := o.fs.OpenReadWrite(o.path, vfs.WriteCategoryUnspecified)
	if err == nil {
		_, err = f.WriteAt(append(b, '\n'), 0)
		err = errors.Join(err, f.Sync(), f.Close(), journal.SyncDir(o.fs, o.fs.PathDir(o.path)))
	}
	if err != nil {
		return errs.New(ErrFailed, "record the claim to the bucket: %w", err)
	}
	return nil
}

func (o *owner) knows(token string) bool { return token != "" && slices.Contains(o.tokens[:], token) }

// inFolder reports whether the store has had no bucket but the folder in its data directory.
func (o *owner) inFolder() bool { return o.bucket == "" || o.bucket == bucketDir }

// wasInFolder reports whether that folder has held its store, and no bucket has since.
func (d *dataDir) wasInFolder() bool { return d.used && d.owner.bucket == bucketDir }

func (o *owner) where(d *dataDir) string {
	if o.inFolder() {
		return d.path(bucketDir)
	}
	return o.bucket
}

func newOwnerToken() string { return rand.Text() }

// draw returns a new token once it is durable. It keeps the one that HEAD has.
func (o *owner) draw(current string) (string, error) {
	slot := slices.Index(o.tokens[:], "")
	if slot < 0 {
		slot = (slices.Index(o.tokens[:], current) + 1) % ownerTokens
	}
	o.tokens[slot] = newOwnerToken()
	return o.tokens[slot], o.write()
}

// confirm records that HEAD has the token, so that no other can get there any more.
func (o *owner) confirm(token, bucket string, encrypted bool) error {
	for i := range o.tokens {
		if o.tokens[i] != token {
			o.tokens[i] = ""
		}
	}
	o.bucket, o.encrypted = bucket, encrypted
	return o.write()
}
