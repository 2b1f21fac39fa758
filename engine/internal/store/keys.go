package store

import (
	"cmp"
	"crypto/cipher"
	"errors"
	"io/fs"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/slotfile"
	"github.com/coppicefs/coppice/internal/errs"
)

// keyFiles each hold all of a data directory's keys, since its journal cannot be read without them. They are replaced
// in this order, and nothing is encrypted with a new key until both have it.
var keyFiles = [...]string{"keys", "keys.spare"}

// directoryKeys are the random keys that encrypt a data directory. The user's key only wraps them.
type directoryKeys struct {
	dir     *dataDir
	journal *journal.Keys
	index   cipher.AEAD

	mu     sync.Mutex
	stored *record.DirectoryKeys
	// secrets are the user's key, and the one that it replaces until the bucket has changed keys too. So a start that
	// fails halfway through that change leaves a directory which either key opens.
	secrets [][]byte
}

func wrapperOf(secret []byte) cipher.AEAD { return frame.NewAEAD(secret, "coppice data directory") }

func useKeys(d *dataDir, stored *record.DirectoryKeys) (_ *directoryKeys, err error) {
	k := &directoryKeys{dir: d, stored: stored, secrets: d.secrets, index: frame.NewAEAD(stored.GetIndex(), "index")}
	var stretches []journal.Stretch
	for _, s := range stored.GetJournal() {
		stretches = append(stretches, journal.Stretch{Start: s.GetStart(), Key: s.GetKey()})
	}
	k.journal, err = journal.NewKeys(stretches, k.saveStretches)
	return k, err
}

// createKeys gives a data directory new keys, in place of any that it has.
func createKeys(d *dataDir) (*directoryKeys, error) {
	k, err := useKeys(d, &record.DirectoryKeys{
		Version: record.Version, Index: frame.NewKey(), Journal: []*record.Stretch{{Key: frame.NewKey()}},
	})
	if err != nil {
		return nil, err
	}
	return k, k.write()
}

// readKeys returns the keys in the first file that is sound.
func readKeys(d *dataDir) (*directoryKeys, error) {
	if len(d.secrets) == 0 {
		return nil, errs.New(errs.ErrWrongKey, "%s is encrypted; pass its key with --key-file", d.root)
	}
	var failure error
	for _, name := range keyFiles {
		stored, err := readKeyFile(d, d.path(name))
		if err == nil {
			return useKeys(d, stored)
		}
		failure = cmp.Or(failure, err)
	}
	return nil, failure
}

func readKeyFile(d *dataDir, path string) (*record.DirectoryKeys, error) {
	content, err := slotfile.ReadAll(d.fs, path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errs.New(errs.ErrDamaged, "%s is missing, and the journal cannot be read without it; restore it, "+
			"or if the store has a bucket, take that over from an empty data directory", path)
	}
	if err != nil {
		return nil, errs.New(errs.ErrFailed, "open the store: %w", err)
	}
	file, stored := &record.KeysFile{}, &record.DirectoryKeys{}
	if err := record.Decode(content, file); err != nil {
		return nil, err
	}
	for _, wrapped := range file.GetWrapped() {
		for _, secret := range d.secrets {
			if encoded, err := wrapperOf(secret).Open(nil, nil, wrapped, nil); err == nil {
				return stored, record.Decode(encoded, stored)
			}
		}
	}
	return nil, errs.New(errs.ErrWrongKey, "%s is encrypted with another key; to change keys, pass the old one with "+
		"--old-key-file", d.root)
}

func (k *directoryKeys) saveStretches(stretches []journal.Stretch) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.stored.Journal = nil
	for _, s := range stretches {
		k.stored.Journal = append(k.stored.Journal, &record.Stretch{Start: s.Start, Key: s.Key})
	}
	return k.write()
}

// forgetOldSecret leaves the keys wrapped by the user's new key alone.
func (k *directoryKeys) forgetOldSecret() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	both := k.secrets
	if len(both) == 1 {
		return nil
	}
	k.secrets = both[:1]
	err := k.write()
	if err != nil {
		k.secrets = both
	}
	return err
}

// write returns once both files are durable. The caller holds mu.
func (k *directoryKeys) write() error {
	encoded, err := proto.Marshal(k.stored)
	if err != nil {
		return err
	}
	file := &record.KeysFile{Version: record.Version}
	for _, secret := range k.secrets {
		file.Wrapped = append(file.Wrapped, wrapperOf(secret).Seal(nil, nil, encoded, nil))
	}
	content, err := proto.Marshal(file)
	if err != nil {
		return err
	}
	for _, name := range keyFiles {
		err := k.dir.withSpareRoom(func() error { return k.dir.replaceFile(k.dir.path(name), content) })
		if err != nil {
			return errs.New(errs.ErrFailed, "store the data directory's keys: %w", err)
		}
	}
	return nil
}
