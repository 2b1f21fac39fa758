package fuse

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"

	"github.com/moby/sys/mountinfo"

	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/vfs"
)

// This file moves a mount to another process. The kernel sees only that its requests wait for a moment.

// State is what another process needs to go on serving a mount, besides its device and its session. That process may
// be of a later release, so add fields, and change none.
type State struct {
	Entry     mountinfo.Info
	Lean      bool
	Temporary bool
	// Init is the kernel's first request, and Features are the flags that were agreed in the reply.
	Init     []byte
	Features uint64
	// LockWaits are requests that have been read, and have had no reply.
	LockWaits [][]byte

	Files      []FileState
	LastHandle uint64

	Reports     []ReportState
	ReportsMade uint64
}

// FileState is a file that the kernel has open.
type FileState struct {
	Handle uint64
	Ino    vfs.Ino
	Locked bool
	// Number is the session's name for the file. A version of .coppice/status.json has a Report instead.
	Number uint64
	Report *ReportState
}

// ReportState is a version of .coppice/status.json that the kernel knows.
type ReportState struct {
	Node, Lookups uint64
	Attr          vfs.Attr
	Content       []byte
}

// Suspend stops taking requests, and returns once the session has none in progress. If it fails, the mount goes on.
// Otherwise the caller must call Resume or Release.
func (m *Mount) Suspend(ctx context.Context) error {
	err := m.echo.pause(ctx) // The next process would take its requests for real ones.
	m.loop.gate.close()
	if err = cmp.Or(err, m.loop.drain(ctx)); err != nil {
		m.Resume()
		return fmt.Errorf("some calls are still waiting for their server: %w", err)
	}
	return nil
}

// Resume has a mount take requests, after Suspend or Inherit.
func (m *Mount) Resume() {
	m.loop.gate.open()
	m.echo.resume()
}

// Export describes a suspended mount, and returns a copy of its device, which the caller must close. Number returns
// the session's name for one of its open files.
func (m *Mount) Export(number func(vfs.File) uint64) (State, *os.File, error) {
	l := m.loop
	state := State{
		Entry: *m.entry, Lean: m.lean, Temporary: m.temporary, Init: l.init, Features: l.features,
		LockWaits: l.waits.requests(),
	}
	l.handler.files.export(&state, number)
	l.handler.reports.export(&state)
	device, err := descriptor.Copy(l.device.file)
	return state, device, err
}

// Release leaves a suspended mount to the process that has inherited it. It closes the session, which the caller must
// have detached from its server first.
func (m *Mount) Release() {
	m.handedOver.Store(true)
	m.loop.gate.end()
}

// Inherit serves a mount that another process has exported, and takes its device. File returns the session's open file
// with a number. The mount is suspended until Resume is called.
func Inherit(
	state State, device *os.File, open vfs.Opener, file func(number uint64) vfs.File, log *slog.Logger,
) (*Mount, error) {
	opts := Options{Lean: state.Lean, Temporary: state.Temporary, Log: cmp.Or(log, slog.New(slog.DiscardHandler))}
	m, err := newMount(open, opts)
	if err != nil {
		return nil, err
	}
	h := newHandler(m.fs, m.echo, opts.Log)
	h.reports.inherit(state)
	if err := h.files.inherit(state, file); err != nil {
		return nil, err
	}
	// The parser must expect only the features that the earlier process agreed to.
	l := newLoop(newDevice(device), h, opts, ^state.Features)
	if _, err := l.negotiate(state.Init); err != nil {
		return nil, err
	}
	l.gate.close()
	for _, q := range state.LockWaits {
		l.readers.running.Go(func() { l.inheritLockWait(q) })
	}
	m.entry = &state.Entry
	m.serve(l, state.Entry.Mountpoint)
	return m, nil
}

func (t *fileTable) export(state *State, number func(vfs.File) uint64) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	state.LastHandle = t.last
	for handle, f := range t.open {
		file := FileState{Handle: handle, Ino: f.ino, Locked: f.locked.Load()}
		if r, isReport := f.File.(*report); isReport {
			file.Report = new(r.export())
		} else {
			file.Number = number(f.File)
		}
		state.Files = append(state.Files, file)
	}
}

func (t *fileTable) inherit(state State, file func(number uint64) vfs.File) error {
	t.last, t.open, t.closing = state.LastHandle, map[uint64]*openFile{}, map[*openFile]struct{}{}
	for _, was := range state.Files {
		f := &openFile{ino: was.Ino}
		if was.Report != nil {
			f.File = was.Report.report()
		} else {
			f.File = file(was.Number)
		}
		if f.File == nil {
			return fmt.Errorf("the session lacks inode %d, which the kernel has open", was.Ino)
		}
		f.locked.Store(was.Locked)
		t.open[was.Handle] = f
	}
	return nil
}

func (t *reportTable) export(state *State) {
	t.mu.Lock()
	defer t.mu.Unlock()
	state.ReportsMade = t.made
	for _, r := range t.byID {
		state.Reports = append(state.Reports, r.export())
	}
}

func (t *reportTable) inherit(state State) {
	t.made, t.byID = state.ReportsMade, map[uint64]*report{}
	for _, was := range state.Reports {
		t.byID[was.Node] = was.report()
	}
}

func (r *report) export() ReportState {
	return ReportState{Node: r.id, Lookups: r.lookups, Attr: r.attr, Content: r.content}
}

func (s ReportState) report() *report {
	return &report{Reader: bytes.NewReader(s.Content), content: s.Content, attr: s.Attr, id: s.Node, lookups: s.Lookups}
}
