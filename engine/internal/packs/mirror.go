package packs

import (
	"context"
	"errors"
	"path"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// Mirror is a folder on the host with copies of HEAD and its manifests, from which a server starts while its bucket is
// down. The copy of HEAD is replaced before the Store goes by a new one, so the journal is never trimmed past it.
type Mirror interface {
	Has(name string) bool
	Read(name string) ([]byte, error)
	// Write returns once a file is durable.
	Write(name string, content []byte) error
	// Remove returns once a file is gone for good. One that does not exist is no error.
	Remove(name string) error
	// KeepOnly deletes every other file. Its failure does no harm that a later call cannot put right.
	KeepOnly(names ...string)
}

// mirroredVersion stands in for the version of a HEAD that came from the mirror. No swap is based on it.
const mirroredVersion = "mirrored"

func mirrorName(manifest *record.Object) string { return path.Base(manifest.GetName()) }

func (s *Store) updatesMirror() bool { return s.opts.Mirror != nil && !s.opts.ReadOnly }

// mirrorManifest copies a manifest, without its spare HEAD. After a failure, the mirror does not load.
func (s *Store) mirrorManifest(manifest *record.Object, stored []byte) {
	if s.updatesMirror() && !s.opts.Mirror.Has(mirrorName(manifest)) {
		_ = s.opts.Mirror.Write(mirrorName(manifest), stored)
	}
}

// adopt makes a state the current one, once it is known to be this server's or its cluster's.
func (s *Store) adopt(e *bucketState) {
	if s.updatesMirror() {
		s.mirrorHead(e)
	}
	s.current.Store(e)
}

func (s *Store) mirrorHead(e *bucketState) {
	var names []string
	for _, manifest := range e.head.GetManifests() {
		names = append(names, mirrorName(manifest))
	}
	if last, _ := s.opts.Mirror.Read(headName); string(last) == e.encoded {
		return
	}
	if err := s.opts.Mirror.Write(headName, []byte(e.encoded)); err != nil {
		s.opts.Mirror.KeepOnly(names...) // A full host must go on flushing, and an old HEAD would mislead a start.
		return
	}
	s.opts.Mirror.KeepOnly(append(names, headName)...)
}

// ForgetMirror is for a server that knows the bucket to have gone on without it. It then cannot start without the
// bucket, until it has claimed or followed that again.
func (s *Store) ForgetMirror() error {
	if !s.updatesMirror() {
		return nil
	}
	if err := s.opts.Mirror.Remove(headName); err != nil {
		return errs.New(errs.ErrFailed, "delete the data directory's copy of HEAD: %w", err)
	}
	return nil
}

// HasMirror reports whether LoadMirror may succeed.
func (s *Store) HasMirror() bool { return s.opts.Mirror != nil && s.opts.Mirror.Has(headName) }

// LoadMirror is Load from the mirror. It changes nothing if admit refuses what is there.
func (s *Store) LoadMirror(admit Admit) error {
	encoded, err := s.opts.Mirror.Read(headName)
	if err != nil {
		return err
	}
	sealed, head, err := decodeHead(string(encoded))
	if err != nil {
		return errors.New("the copy of HEAD is damaged")
	}
	e := &bucketState{encoded: string(encoded), version: mirroredVersion}
	read := func(_ context.Context, manifest *record.Object) ([]byte, error) {
		return s.opts.Mirror.Read(mirrorName(manifest))
	}
	if err := s.loadManifestsWith(s.life, e, sealed, head, read); err != nil {
		return err
	}
	if err := admit(e.describe(), e.Contents); err != nil {
		return err
	}
	s.current.Store(e)
	return nil
}
