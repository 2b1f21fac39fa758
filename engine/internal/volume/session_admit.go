package volume

import (
	"context"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file decides whether a new session may join those that a volume has.

// ErrEvicted ends a session whose disk was taken by force.
var ErrEvicted = errs.New(errs.ErrStale, "another session took exclusive use of the disk by force")

// Applicant is a session that asks to be opened.
type Applicant struct {
	OpenOptions
	Caller *auth.Caller
	// Ref names the volume in errors.
	Ref vfs.Ref
	// TryKeys are those of the request that opens the session.
	TryKeys TryKeys
	// Resuming is set if the client has had the session before.
	Resuming bool
}

// NewApplicant takes the try keys from the request's context.
func NewApplicant(ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts OpenOptions) Applicant {
	return Applicant{OpenOptions: opts, Caller: caller, Ref: ref, TryKeys: TryKeysOf(ctx)}
}

// Open admits and registers a session in this process. It needs the volume locked for writing, and the exclusive
// barrier.
func (v *Volume) Open(a Applicant) (*Session, error) {
	opts, err := v.Admit(a)
	if err != nil {
		return nil, err
	}
	if opts.Frozen {
		v, err = v.group.Catalog.Pin(v, true)
		if err != nil {
			return nil, err
		}
	}
	s := v.Register(a.Caller, opts)
	s.NoteBeginning()
	return s, nil
}

// Admit refuses a new session, or evicts the writers in its way and returns the options that it gets. It needs the same
// locks as Open.
func (v *Volume) Admit(a Applicant) (OpenOptions, error) {
	opts := a.OpenOptions
	mayWrite := a.Caller.Has(auth.MayWrite) && !v.group.ReadOnly && !v.IsCheckpoint() && !v.LinkIsReadOnly()
	opts.ReadOnly = opts.ReadOnly || opts.Frozen || !mayWrite
	switch {
	case opts.Exclusive && opts.ReadOnly:
		return opts, errs.New(errs.ErrInvalid,
			"only a session that writes can be exclusive, and this one on %s is read-only", a.Ref)
	case opts.Force && !opts.Exclusive:
		return opts, errs.New(errs.ErrInvalid, "only exclusive use can be taken by force")
	case opts.ReadOnly:
		return opts, nil
	}
	if err := v.admitDuringTry(a); err != nil {
		return opts, err
	}
	for _, other := range v.sessions {
		inTheWay := !other.readOnly && (opts.Exclusive || other.exclusive)
		if !inTheWay {
			continue
		}
		if !opts.Force {
			return opts, errs.New(errs.ErrBusy, "%s is in use by %s, and %w", a.Ref, other.holder, errs.ErrExclusive)
		}
		if err := other.evict(); err != nil {
			return opts, err
		}
	}
	return opts, nil
}

func (s *Session) evict() error {
	if s.remote != nil {
		return s.remote.Evict()
	}
	s.noteEnding(record.How_HOW_FENCED)
	s.Disconnect(ErrEvicted)
	return nil
}

// AdmitOutsideWriter refuses a change from outside any registered session if a session has exclusive use. Otherwise it
// tells the sessions that they share the volume. It needs the barrier.
func (v *Volume) AdmitOutsideWriter() error {
	for _, s := range v.sessions {
		if s.exclusive {
			return errs.New(errs.ErrBusy, "the disk is in exclusive use by %s", s.holder)
		}
		s.shared.Store(true)
	}
	return nil
}
