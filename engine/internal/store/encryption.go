package store

import (
	"context"
	"crypto/cipher"
	"errors"
	"time"

	"golang.org/x/time/rate"

	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// With a key, the data directory is encrypted too. A directory that holds anything is encrypted only once the bucket
// has that key, so a start with a wrong or a mistaken key changes nothing.

// ErrEncryptFirst is how Start ends once the bucket has the key, if the data directory is not encrypted yet. The caller
// must close the store, and open it again with Options.Encrypt.
var ErrEncryptFirst = errors.New("the data directory must be encrypted before it is used")

// needsEncryption reports whether there is a key, which the data directory does not have.
func (d *dataDir) needsEncryption() bool { return len(d.secrets) > 0 && d.keys == nil }

// unlock reads the keys of a data directory that is encrypted.
func (d *dataDir) unlock() (err error) {
	if d.id.Version >= encryptedStoreVersion {
		d.keys, err = readKeys(d)
	}
	return err
}

// encrypt gives the data directory keys, and encrypts its journal. It deletes the index and the cache, which are made
// again. Nothing may be open. The store file is written in between, so after a crash it is either run again, or
// encryptSegments is.
func (d *dataDir) encrypt(opts *Options) error {
	for _, folder := range []string{indexDir, damagedIndexDir, cacheDir} {
		if err := d.fs.RemoveAll(d.path(folder)); err != nil {
			return errs.New(errs.ErrFailed, "encrypt the data directory: %w", err)
		}
	}
	keys, err := createKeys(d)
	if err != nil {
		return err
	}
	encrypted := d.id
	encrypted.Version = encryptedStoreVersion
	if err := d.withSpareRoom(func() error { return d.writeIdentity(encrypted) }); err != nil {
		return errs.New(errs.ErrFailed, "encrypt the data directory: %w", err)
	}
	d.id, d.keys = encrypted, keys
	return d.encryptSegments(opts)
}

// encryptSegments encrypts whatever is still plain in the journal of an encrypted data directory.
func (d *dataDir) encryptSegments(opts *Options) error {
	if d.keys == nil {
		return nil
	}
	files := d.journalOptions()
	starts, err := journal.PlainSegments(files)
	if err != nil {
		return errs.New(errs.ErrFailed, "list the journal: %w", err)
	}
	progress := rate.Sometimes{Interval: 5 * time.Second}
	for i, start := range starts {
		progress.Do(func() { opts.Log.Info("encrypting the journal", "segments_left", len(starts)-i) })
		if err := d.withSpareRoom(func() error { return journal.EncryptSegment(files, start) }); err != nil {
			return errs.New(errs.ErrFailed, "encrypt the journal, which needs room on the host for one more segment; "+
				"the next start goes on from here: %w", err)
		}
	}
	return nil
}

func (d *dataDir) journalKeys() *journal.Keys {
	if d.keys == nil {
		return nil
	}
	return d.keys.journal
}

func (d *dataDir) indexCipher() cipher.AEAD {
	if d.keys == nil {
		return nil
	}
	return d.keys.index
}

// cacheKey returns the key that encrypts the cache, or nil. It follows from the user's key, since a change of that may
// well cost the cache.
func (d *dataDir) cacheKey() []byte {
	if len(d.secrets) == 0 {
		return nil
	}
	return frame.DeriveKey(d.secrets[0], "coppice cache")
}

// finishKeyChange has the data directory drop the user's old key, once the bucket has.
func (s *Store) finishKeyChange() error {
	if s.dir.keys == nil || s.packs.NeedsNewKey() {
		return nil
	}
	return s.dir.keys.forgetOldSecret()
}

// Encrypt encrypts a node's data directory if there is a key, and it is not encrypted yet. It waits until the bucket
// has shown that key to be the cluster's. It is part of replica.Host.
func (m *Member) Encrypt(ctx context.Context, c *replica.Cluster) error {
	if !m.dir.needsEncryption() {
		return nil
	}
	s := newStore(m.opts, m.dir)
	defer s.life.End(errs.ErrClosed)
	s.packs, s.cluster = s.NewBucketView(), c
	warning := rate.Sometimes{Interval: time.Minute}
	for {
		limited, cancel := context.WithTimeout(ctx, StartTimeout)
		err := s.followHead(limited)
		cancel()
		if err == nil {
			break
		}
		if !isOutage(err) {
			return err
		}
		warning.Do(func() { m.opts.Log.Warn("waiting for the bucket, to check this node's key", "error", err) })
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	if err := s.requireClustersKey(); err != nil {
		return err
	}
	return m.dir.encrypt(&m.opts)
}

func (s *Store) requireClustersKey() error {
	if s.opts.Key != nil && !s.packs.HasKey() {
		return errs.New(errs.ErrWrongKey, "%s is not encrypted, and a cluster's store keeps the kind of key that it "+
			"was founded with", s.opts.BucketName)
	}
	return nil
}
