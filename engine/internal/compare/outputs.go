package compare

import (
	"bytes"
	"errors"
	"path"
	"slices"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/filesys"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file handles a merge that brings build output to a disk that has changes of its own. Neither side built with
// the other's changes, so the files of both get the merge's time in this order:
//
//  1. Their compiled files. Our own build output keeps its times, and so is older still.
//  2. Our other changed files, which their output was built without.
//  3. Their other files. These come last because one of ours may be output that nothing marks as such.

// compiledExtensions are those of files that a compiler or a linker makes, and that need not be executable.
var compiledExtensions = []string{
	".a", ".class", ".dll", ".dylib", ".exe", ".gch", ".jar", ".lo", ".pch", ".pyc", ".rlib", ".so", ".wasm",
}

// programHeaders begin ELF and 64-bit Mach-O programs.
var programHeaders = [][]byte{[]byte("\x7fELF"), []byte("\xcf\xfa\xed\xfe")}

// isCompiled reports whether a file is a program or a library. Unlike a product it may be a build's input too, as
// a vendored library is, so a merge must still make it look new.
func (s *State) isCompiled(file filesys.Attr, name string) (bool, error) {
	if slices.Contains(compiledExtensions, path.Ext(name)) {
		return true, nil
	}
	header := make([]byte, 4)
	if file.Type() != syscall.S_IFREG || file.Mode&0o111 == 0 || file.Size < int64(len(header)) {
		return false, nil
	}
	if err := s.ReadFile(file.Ino, header, 0); err != nil {
		return false, err
	}
	return slices.ContainsFunc(programHeaders, func(h []byte) bool { return bytes.Equal(h, header) }), nil
}

// stampTheirs gives a step the stamp for a file that it takes from theirs, and notes whether that is build output.
func (m *merger) stampTheirs(s *step, theirs node) (err error) {
	s.stamp, err = m.products.stampFor(theirs.Attr, theirs.Dentry)
	if err != nil || m.DryRun {
		return err
	}
	if s.stamp != nil {
		s.stamp.compiled, err = m.Theirs.isCompiled(theirs.Attr, theirs.Name)
	}
	if s.stamp == nil || s.stamp.compiled {
		m.products.foundOutput = true
	}
	return err
}

// planTimes finds which of our own files need the merge's time, and gives all stamps their delays.
func (m *merger) planTimes() error {
	var compiled, others []*Stamp
	for _, s := range m.steps {
		switch {
		case s.stamp == nil:
		case s.stamp.compiled:
			compiled = append(compiled, s.stamp)
		default:
			others = append(others, s.stamp)
		}
	}
	ours, err := m.stampsOfOurChanges()
	if err != nil {
		return err
	}
	if len(ours) == 0 {
		orderStamps(slices.Concat(compiled, others))
		return nil
	}
	orderStamps(compiled, ours, others)
	// These steps come first, so that one which takes the same file from theirs overrules them.
	steps := make([]step, 0, len(ours)+len(m.steps))
	for _, stamp := range ours {
		steps = append(steps, step{stamp: stamp})
	}
	m.steps = append(steps, m.steps...)
	return nil
}

// stampsOfOurChanges returns stamps for the files that we have changed since the base, apart from build output.
// There are none unless the merge brings build output.
func (m *merger) stampsOfOurChanges() (stamps []*Stamp, err error) {
	if !m.products.foundOutput || len(m.steps) == 0 {
		return nil, nil
	}
	err = m.eachForwarded(m.Base, m.Ours, func(stamp Stamp) error {
		file, err := m.Ours.stat(stamp.File)
		if err != nil {
			return err
		}
		dentries, err := m.Ours.dentries(stamp.File)
		if err != nil || len(dentries) == 0 {
			return err
		}
		compiled, err := m.Ours.isCompiled(file, dentries[0].Name)
		if err != nil || compiled {
			return err
		}
		stamp.ours = true
		stamps = append(stamps, &stamp)
		return m.Spend(stepBytes / 2)
	})
	return stamps, err
}

// orderStamps gives stamps their delays. Each group keeps its own order, and comes after the group before it.
func orderStamps(groups ...[]*Stamp) {
	var start time.Duration
	for _, group := range groups {
		var order timeOrder
		for _, stamp := range group {
			order = append(order, stamp.Modified.UnixNano())
		}
		order = order.sorted()
		for _, stamp := range group {
			stamp.Delay = start + order.delay(stamp.Modified)
		}
		start += time.Duration(len(order))
	}
}

// applyToOurs stamps a file of ours. The plan does not depend on that file, so it may have been written or removed.
func (s *Stamp) applyToOurs(t *filesys.Txn) error {
	file, err := t.Stat(s.File)
	isOldVersion := err == nil && file.Type() == 0
	if isOldVersion || errors.Is(err, errs.ErrStale) {
		return nil
	}
	if err != nil {
		return err
	}
	original, err := t.OriginalTime(file)
	if err != nil {
		return err
	}
	return t.Stamp(s.File, t.Now.Add(s.Delay), original)
}
