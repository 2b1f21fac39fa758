package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/egress"
)

// Guests trust the proxy's certificate authority for every site, so its key is a credential. Like the values of
// secrets, it is kept in a file on the host and in no disk, so it never reaches a bucket. A guest is given its host's
// certificate each time that it is started or resumed.

// authorityFile is in the host's folder. Release 1 had a file of this name among the records.
const authorityFile = "authority.pem"

// proxyAuthority returns the host's certificate authority. The first call on a machine creates it.
func (h *Host) proxyAuthority(ctx context.Context) (*egress.Authority, error) {
	h.authorityMu.Lock()
	defer h.authorityMu.Unlock()
	if h.authority != nil {
		return h.authority, nil
	}
	inRecords, err := h.records.read(ctx, authorityFile)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(h.opts.Dir, authorityFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text, err = writeAuthority(path, inRecords)
	}
	if err != nil {
		return nil, err
	}
	authority, err := egress.ParseAuthority(text)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged (%w); remove it, and the server will make a new one", path, err)
	}
	if inRecords != nil {
		if err := h.records.removeFile(ctx, authorityFile); err != nil {
			return nil, err
		}
	}
	h.authority = authority
	return authority, nil
}

// writeAuthority stores an authority's PEM text, or a new authority if text is nil. The text is release 1's authority,
// which paused processes still trust.
func writeAuthority(path string, text []byte) (_ []byte, err error) {
	if text == nil {
		text, err = egress.NewAuthority()
	}
	if err != nil {
		return nil, err
	}
	return text, writePrivate(path, text)
}

// writePrivate atomically replaces a file that only its owner may read.
func writePrivate(path string, text []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, text, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}
