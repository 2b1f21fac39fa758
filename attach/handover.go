package attach

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// This file moves an attachment to another process. The device's users only wait for a moment.

// handoverState may be read by a later release, so add fields, and change none.
type handoverState struct {
	Info          Info
	Folder        string
	AskedReadOnly bool
	Privileged    bool
	NoExec        bool
	Patience      time.Duration
	CacheDir      string
	CacheSize     int64
	ImageIno      uint64
	Size, Resized int64
	Ext4          string
	Session       remote.State
	Loop          *fuse.State
	Image         uint64 // the session's number for the file that an NBD device reads and writes
	Connections   []connectionState
}

// Suspend stops the device between requests, and makes its writes durable. It returns what another process must give to
// Inherit, and the caller must close those files. If Suspend fails, the device goes on. Otherwise the caller must call
// Resume or Release. It returns no state for an attachment that has been detached.
func (a *Attachment) Suspend(ctx context.Context) (state []byte, files []*os.File, err error) {
	for !a.deviceMu.TryLock() {
		if backoff.Sleep(ctx, time.Millisecond) != nil {
			return nil, nil, fmt.Errorf("%s is being checkpointed, resized or detached", a.info.Device)
		}
	}
	if a.isDone() {
		a.deviceMu.Unlock()
		return nil, nil, nil
	}
	if err := a.driver.suspend(ctx); err != nil {
		a.deviceMu.Unlock()
		return nil, nil, fmt.Errorf("%s: %w", a.info.Device, err)
	}
	state, files, err = a.export(ctx)
	if err != nil {
		a.Resume()
		return nil, nil, fmt.Errorf("%s: %w", a.info.Device, err)
	}
	return state, files, nil
}

func (a *Attachment) export(ctx context.Context) ([]byte, []*os.File, error) {
	session, err := a.session.Export(ctx)
	if err != nil {
		return nil, nil, err
	}
	state := handoverState{
		Info: a.info, Folder: a.folder.path, AskedReadOnly: a.opts.ReadOnly, Privileged: a.opts.Privileged,
		NoExec:   a.opts.NoExec,
		Patience: a.opts.Patience, ImageIno: a.image.Load(), Size: a.size.Load(), Resized: a.resized.Load(),
		Ext4: string(a.ext4), Session: session, CacheDir: a.opts.CacheDir, CacheSize: a.opts.CacheSize,
	}
	files, err := descriptor.CopyAll(a.folder.held, a.folder.listener)
	if err != nil {
		return nil, nil, err
	}
	ofDriver, err := a.driver.export(&state)
	files = append(files, ofDriver...)
	var encoded bytes.Buffer
	if err == nil {
		err = gob.NewEncoder(&encoded).Encode(state)
	}
	if err != nil {
		descriptor.CloseAll(files)
		return nil, nil, err
	}
	return encoded.Bytes(), files, nil
}

// Resume has a suspended attachment go on in this process.
func (a *Attachment) Resume() {
	a.driver.resume()
	a.deviceMu.Unlock()
}

// Release leaves a suspended attachment to the process that has inherited it, which may start it from then on.
func (a *Attachment) Release() {
	defer a.deviceMu.Unlock()
	a.session.Detach()
	a.driver.handOver()
	_ = a.folder.listener.Close() // The other process has the socket, and the folder's lock.
	a.folder.unlock()
	a.outcome = errs.New(vfs.ErrBusy, "%s has just been handed to another process", a.info.Device)
	close(a.done)
}

// Inherit takes over what Suspend returned in another process. The client must be for the same server and token.
// Nothing is served until start is called, which must wait until the other process has called Release or has ended.
func Inherit(
	c *client.Client, encoded []byte, files []*os.File, log *slog.Logger,
) (start func() *Attachment, err error) {
	var state handoverState
	if err := gob.NewDecoder(bytes.NewReader(encoded)).Decode(&state); err != nil {
		return nil, fmt.Errorf("read an attachment's state: %w", err)
	}
	ref, err := vfs.ParseRef(state.Info.Ref)
	if err != nil {
		return nil, err
	}
	if len(files) < 2 {
		return nil, errors.New("an attachment's descriptors are missing")
	}
	a := inheritedAttachment(state, cmp.Or(log, slog.New(slog.DiscardHandler)).With("ref", state.Info.Ref))
	a.folder.held = files[0]
	if a.folder.listener, err = descriptor.Listener(files[1]); err != nil {
		return nil, err
	}
	var heir *remote.Heir
	a.session, heir = remote.InheritDevice(c.DialMount, a.sessionOptions(c, ref), (*sizeWatcher)(a), state.Session)
	var startDriver func()
	if state.Loop != nil {
		startDriver, err = a.inheritLoop(*state.Loop, heir, files[2:])
	} else {
		startDriver, err = a.inheritNBD(state, heir.File(state.Image), files[2:])
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", a.info.Device, err)
	}
	return func() *Attachment {
		if err := a.folder.write(a.info); err != nil {
			a.opts.Log.Warn("the device is still listed with its earlier process", "error", err)
		}
		heir.Start()
		startDriver()
		a.serve()
		return a
	}, nil
}

func inheritedAttachment(state handoverState, log *slog.Logger) *Attachment {
	a := &Attachment{
		info: state.Info,
		opts: Options{
			ReadOnly: state.AskedReadOnly, Dir: state.Info.Dir, Privileged: state.Privileged, Patience: state.Patience,
			NoExec:   state.NoExec,
			CacheDir: state.CacheDir, CacheSize: state.CacheSize, Log: log,
		},
		folder: &folder{path: state.Folder, lease: state.Session.Lease},
		device: device(filepath.Base(state.Info.Device)), ext4: device(state.Ext4),
		done: make(chan struct{}), answered: make(chan struct{}),
	}
	a.info.PID = os.Getpid()
	a.image.Store(state.ImageIno)
	a.size.Store(state.Size)
	a.resized.Store(state.Resized)
	return a
}

func (l *loopDriver) suspend(ctx context.Context) error { return l.mount.Suspend(ctx) }
func (l *loopDriver) resume()                           { l.mount.Resume() }
func (l *loopDriver) handOver()                         { l.mount.Release() }

func (l *loopDriver) export(state *handoverState) ([]*os.File, error) {
	mount, device, err := l.mount.Export(remote.FileNumber)
	if err != nil {
		return nil, err
	}
	state.Loop = &mount
	return []*os.File{device}, nil
}

// inheritLoop returns the function that starts to serve the loop device's file.
func (a *Attachment) inheritLoop(state fuse.State, heir *remote.Heir, files []*os.File) (start func(), err error) {
	if len(files) != 1 {
		return nil, errors.New("the connection to the kernel is missing")
	}
	mount, err := fuse.Inherit(state, files[0], a.openForFUSE, heir.File, a.opts.Log)
	if err != nil {
		return nil, err
	}
	a.driver = &loopDriver{folder: a.folder, device: a.device, mount: mount}
	return mount.Resume, nil
}
