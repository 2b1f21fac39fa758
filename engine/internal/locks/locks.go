// Package locks keeps one disk's advisory locks, for fcntl and for flock. They live in the engine,
// not in a kernel, so that they hold between mounts. The table is only in memory.
//
// A Table's mutex is taken last, and nothing is called while it is held.
package locks

import (
	"context"
	"slices"
	"sync"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// maxPerFile is the most locks on one file. It bounds the table, and the scan that each request makes.
const maxPerFile = 16_384

// Claim is a Lock, with the session and the open file that asked for it.
type Claim struct {
	vfs.Lock
	File    uint64
	Session any // owners of different sessions are different
	Handle  any // the open file that took it
}

type owner struct {
	session any
	id      uint64
}

func (c *Claim) owner() owner { return owner{c.Session, c.Owner} }

func (c *Claim) overlaps(o *Claim) bool {
	return c.Flock == o.Flock && c.First <= o.Last && o.First <= c.Last
}

// Table holds a disk's locks. Its zero value is ready to use.
type Table struct {
	mu      sync.Mutex
	held    map[uint64][]Claim
	waiting map[*Claim]chan struct{} // closed when the file's locks change
}

// Test returns a lock that conflicts with the claim, if there is one.
func (t *Table) Test(c Claim) (vfs.Lock, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if b := t.blocker(&c); b != nil {
		return b.Lock, true
	}
	return vfs.Lock{}, false
}

// Holds reports whether anyone has a lock on a file.
func (t *Table) Holds(file uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.held[file]) > 0
}

// Try grants a claim at once, or returns errs.ErrLocked.
func (t *Table) Try(c Claim) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.full(&c) {
		return errs.ErrNoLocks
	}
	granted := t.grant(&c)
	if !granted {
		return errs.ErrLocked
	}
	return nil
}

// Wait grants a claim once no lock conflicts with it.
func (t *Table) Wait(ctx context.Context, c Claim) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.full(&c) {
		return errs.ErrNoLocks
	}
	return t.waitUntil(ctx, &c, t.grant)
}

// AwaitFree is like Wait, but grants nothing, so another claim may be granted first.
func (t *Table) AwaitFree(ctx context.Context, c Claim) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.waitUntil(ctx, &c, func(c *Claim) bool { return t.blocker(c) == nil })
}

func (t *Table) waitUntil(ctx context.Context, c *Claim, done func(*Claim) bool) error {
	for !done(c) {
		if !c.Flock && t.waitsFor(c, c.owner(), len(t.waiting)) {
			return errs.ErrDeadlock
		}
		changed := make(chan struct{})
		if t.waiting == nil {
			t.waiting = map[*Claim]chan struct{}{}
		}
		t.waiting[c] = changed
		t.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		t.mu.Lock()
		delete(t.waiting, c)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// Release drops every lock on a file that was taken through the handle.
func (t *Table) Release(file uint64, handle any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if held := t.held[file]; len(held) > 0 {
		t.store(file, slices.DeleteFunc(held, func(c Claim) bool { return c.Handle == handle }))
	}
}

// Of returns a session's locks on a file.
func (t *Table) Of(file uint64, session any) []Claim {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(t.held[file]), func(c Claim) bool { return c.Session != session })
}

// Set replaces a session's locks on a file, even if other locks conflict with them.
func (t *Table) Set(file uint64, session any, claims []Claim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	others := slices.DeleteFunc(t.held[file], func(c Claim) bool { return c.Session == session })
	t.store(file, append(others, claims...))
}

// All returns every lock, in no order.
func (t *Table) All() (claims []Claim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, held := range t.held {
		claims = append(claims, held...)
	}
	return claims
}

func (t *Table) full(c *Claim) bool {
	return c.Mode != vfs.LockNone && len(t.held[c.File]) >= maxPerFile
}

// blocker returns a lock of another owner that conflicts with the claim, or nil.
func (t *Table) blocker(c *Claim) *Claim {
	held := t.held[c.File]
	for i := range held {
		h := &held[i]
		exclusive := h.Mode == vfs.LockExclusive || c.Mode == vfs.LockExclusive
		if exclusive && c.Mode != vfs.LockNone && h.owner() != c.owner() && h.overlaps(c) {
			return h
		}
	}
	return nil
}

// waitsFor reports whether a chain of at most depth waiters leads from the claim to an owner.
func (t *Table) waitsFor(c *Claim, target owner, depth int) bool {
	for ; c != nil && depth >= 0; depth-- {
		b := t.blocker(c)
		if b == nil || b.owner() == target {
			return b != nil
		}
		c = nil
		for w := range t.waiting {
			if !w.Flock && w.owner() == b.owner() {
				c = w
			}
		}
	}
	return false
}

func (t *Table) grant(c *Claim) bool {
	if t.blocker(c) == nil {
		t.replace(*c)
		return true
	}
	if c.Flock { // A flock is released before it waits, or two readers could never both upgrade.
		release := *c
		release.Mode = vfs.LockNone
		t.replace(release)
	}
	return false
}

// replace sets the owner's lock on a span, and keeps what it holds outside. Adjacent locks of one mode are joined.
func (t *Table) replace(c Claim) {
	var kept []Claim
	changed := c.Mode != vfs.LockNone
	span := c
	for _, h := range t.held[c.File] {
		own := h.owner() == c.owner() && h.Flock == c.Flock
		switch {
		case own && h.Mode == c.Mode && h.First-1 <= span.Last && span.First-1 <= h.Last:
			c.First, c.Last = min(c.First, h.First), max(c.Last, h.Last)
		case own && h.overlaps(&span):
			changed = true
			if h.First < span.First {
				before := h
				before.Last = span.First - 1
				kept = append(kept, before)
			}
			if h.Last > span.Last {
				after := h
				after.First = span.Last + 1
				kept = append(kept, after)
			}
		default:
			kept = append(kept, h)
		}
	}
	if c.Mode != vfs.LockNone {
		kept = append(kept, c)
	}
	if changed {
		t.store(c.File, kept)
	}
}

func (t *Table) store(file uint64, claims []Claim) {
	if t.held == nil {
		t.held = map[uint64][]Claim{}
	}
	t.held[file] = claims
	if len(claims) == 0 {
		delete(t.held, file)
	}
	for w, changed := range t.waiting {
		if w.File == file {
			close(changed)
			delete(t.waiting, w)
		}
	}
}
