package store

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/slotfile"
)

const mirrorDir = "mirror"

// mirror is the packs.Mirror in a data directory.
type mirror struct{ dir *dataDir }

func (m mirror) folder() string          { return m.dir.fs.PathJoin(m.dir.root, mirrorDir) }
func (m mirror) path(name string) string { return m.dir.fs.PathJoin(m.folder(), name) }

func (m mirror) Has(name string) bool {
	_, err := m.dir.fs.Stat(m.path(name))
	return err == nil
}

func (m mirror) Read(name string) ([]byte, error) { return slotfile.ReadAll(m.dir.fs, m.path(name)) }

func (m mirror) Write(name string, content []byte) error {
	if err := m.dir.makeDirs(m.folder()); err != nil {
		return err
	}
	return m.dir.replaceFile(m.path(name), content)
}

func (m mirror) KeepOnly(kept ...string) {
	names, _ := m.dir.fs.List(m.folder())
	for _, name := range names {
		if !slices.Contains(kept, name) {
			_ = m.dir.fs.Remove(m.path(name))
		}
	}
}

func (m mirror) Remove(name string) error {
	err := m.dir.fs.Remove(m.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return journal.SyncDir(m.dir.fs, m.folder())
}
