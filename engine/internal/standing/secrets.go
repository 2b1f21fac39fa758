package standing

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/google/renameio/v2"

	"github.com/coppicefs/coppice/engine/internal/lifetime"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const (
	secretsFolder = "push-tokens"
	// maxSaved is the size of the largest token or CA that is saved, in bytes. No quota covers those files.
	maxSaved = 16 << 10
)

// secrets is the folder in which a single server saves the tokens and certificates that did not come as files. A record
// names a saved file by its bare name, and any other by an absolute path.
type secrets struct {
	Config
	folder string
	unused chan struct{} // signals that a file may no longer be needed
	saving sync.Mutex    // held from when a file is written until the catalog names it
}

func newSecrets(config Config) *secrets {
	folder := filepath.Join(config.DataDir, secretsFolder)
	return &secrets{Config: config, folder: folder, unused: make(chan struct{}, 1)}
}

// check refuses what save could not keep.
func (s *secrets) check(to Receiver) error {
	switch {
	case s.Store.InCluster() && (to.Token != "" || len(to.CA) > 0):
		return errs.New(errs.ErrInvalid, "a cluster stores no secret, so a standing copy needs its token in a file "+
			"on every node, which an administrator names with --to-token-file")
	case len(to.Token) > maxSaved || len(to.CA) > maxSaved:
		return errs.New(errs.ErrInvalid, "a standing copy's token and its CA are each at most %d KiB", maxSaved>>10)
	}
	return nil
}

// save writes the receiver's token and CA to files, names those in the record, and then calls commit.
func (s *secrets) save(to Receiver, stored *record.StandingCopy, commit func() error) (err error) {
	s.saving.Lock()
	defer s.saving.Unlock()
	defer s.noteUnused()
	if to.Token != "" {
		stored.TokenFile, err = s.write([]byte(to.Token))
	}
	if err == nil && len(to.CA) > 0 {
		stored.CaFile, err = s.write(to.CA)
	}
	if err != nil {
		return errs.New(errs.ErrFailed, "save the receiver's token: %w", withoutPath(err))
	}
	return commit()
}

func (s *secrets) write(content []byte) (name string, err error) {
	name = rand.Text()
	if err := os.MkdirAll(s.folder, 0o700); err != nil {
		return "", err
	}
	if err := renameio.WriteFile(s.path(name), content, 0o600, renameio.WithTempDir(s.folder)); err != nil {
		return "", err
	}
	return name, errors.Join(syncFolder(s.folder), syncFolder(s.DataDir))
}

func syncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	defer folder.Close()
	return folder.Sync()
}

// withoutPath leaves the server's paths out of an error that a tenant will see.
func withoutPath(err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return failure.Err
	}
	return err
}

// path returns the path of a file that a record names.
func (s *secrets) path(name string) string {
	if name == "" || filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(s.folder, filepath.Base(name))
}

// receiverOf returns a copy's receiver, with its token and CA as paths.
func (s *secrets) receiverOf(settings *record.StandingCopy) (Receiver, error) {
	to := Receiver{
		URL: settings.GetUrl(), Tenant: settings.GetTenant(),
		TokenFile: s.path(settings.GetTokenFile()), CAFile: s.path(settings.GetCaFile()),
		Insecure: settings.GetInsecure(), AllowPrivate: settings.GetAllowPrivate(),
	}
	if _, err := os.Stat(to.TokenFile); errors.Is(err, fs.ErrNotExist) && !filepath.IsAbs(settings.GetTokenFile()) {
		return Receiver{}, errs.New(errs.ErrNotFound, "the receiver's token was saved in another data directory; "+
			"give it again with 'coppice push --every'")
	}
	return to, nil
}

func (s *secrets) noteUnused() { lifetime.Wake(s.unused) }

// removeUnused removes the files that the catalog no longer names, now and at each signal, until the store closes.
func (s *secrets) removeUnused() {
	life := s.Store.Lifetime()
	for s.noteUnused(); life.Await(nil, s.unused); {
		if err := s.sweep(); err != nil && life.Err() == nil {
			s.Log.Warn("the saved token of a stopped standing copy could not be removed", "error", err)
		}
	}
}

func (s *secrets) sweep() error {
	s.saving.Lock()
	defer s.saving.Unlock()
	files, err := os.ReadDir(s.folder)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil || len(files) == 0 {
		return err
	}
	used := s.usedNames()
	if err := s.Store.SyncAll(); err != nil { // A crash must not bring back a copy whose token has gone.
		return err
	}
	for _, file := range files {
		if !used[file.Name()] {
			err = errors.Join(err, os.Remove(s.path(file.Name())))
		}
	}
	return err
}

// usedNames includes the files of deleted disks, since those can be restored.
func (s *secrets) usedNames() map[string]bool {
	used := map[string]bool{}
	s.Catalog.RLock()
	defer s.Catalog.RUnlock()
	for e := range s.Catalog.All() {
		for _, c := range e.Info().GetStandingCopies() {
			used[c.GetTokenFile()], used[c.GetCaFile()] = true, true
		}
	}
	return used
}
