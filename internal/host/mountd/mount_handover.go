package mountd

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/vfs"
)

// This file moves a mount to another process, as package attach moves a device.

// mountState may be read by a later release, so add fields, and change none.
type mountState struct {
	Record  Record
	Kernel  fuse.State
	Session remote.State
}

// Suspend is part of served.
func (m *Mount) Suspend(ctx context.Context) (state []byte, files []*os.File, err error) {
	for !m.mu.TryLock() {
		if backoff.Sleep(ctx, time.Millisecond) != nil {
			return nil, nil, fmt.Errorf("%s is being unmounted", m.record.Dir)
		}
	}
	select {
	case <-m.live.Done():
		m.mu.Unlock()
		return nil, nil, nil
	default:
	}
	if err := m.live.Suspend(ctx); err != nil {
		m.mu.Unlock()
		return nil, nil, fmt.Errorf("%s: %w", m.record.Dir, err)
	}
	state, files, err = m.export(ctx)
	if err != nil {
		m.Resume()
		return nil, nil, fmt.Errorf("%s: %w", m.record.Dir, err)
	}
	return state, files, nil
}

func (m *Mount) export(ctx context.Context) ([]byte, []*os.File, error) {
	session, err := m.session.Export(ctx)
	if err != nil {
		return nil, nil, err
	}
	kernel, device, err := m.live.Export(remote.FileNumber)
	if err != nil {
		return nil, nil, err
	}
	files, err := descriptor.CopyAll(m.folder.held, m.listener)
	files = append(files, device)
	var encoded bytes.Buffer
	if err == nil {
		err = gob.NewEncoder(&encoded).Encode(mountState{Record: m.record, Kernel: kernel, Session: session})
	}
	if err != nil {
		descriptor.CloseAll(files)
		return nil, nil, err
	}
	return encoded.Bytes(), files, nil
}

// Resume is part of served.
func (m *Mount) Resume() {
	m.live.Resume()
	m.mu.Unlock()
}

// Release is part of served.
func (m *Mount) Release() {
	defer m.mu.Unlock()
	m.handedOver.Store(true)
	m.session.Detach()
	m.live.Release()
	_ = m.listener.Close() // The other process has the socket.
}

// inheritMount is like attach.Inherit.
func inheritMount(c *client.Client, encoded []byte, files []*os.File) (start func() *Mount, err error) {
	var state mountState
	if err := gob.NewDecoder(bytes.NewReader(encoded)).Decode(&state); err != nil {
		return nil, fmt.Errorf("read a mount's state: %w", err)
	}
	if len(files) != 3 {
		return nil, errors.New("a mount's descriptors are missing")
	}
	m := newMount(c, state.Record, nil)
	m.folder = folder{path: m.record.Folder, held: files[0]}
	if m.listener, err = descriptor.Listener(files[1]); err != nil {
		return nil, err
	}
	opts, err := m.sessionOptions()
	if err != nil {
		return nil, err
	}
	var heir *remote.Heir
	open := func(cache vfs.Cache) (vfs.FileSystem, error) {
		m.cache = cache
		m.session, heir = remote.Inherit(m.dial, opts, cache, state.Session)
		return m.fileSystem(), nil
	}
	file := func(number uint64) vfs.File { return heir.File(number) }
	if m.live, err = fuse.Inherit(state.Kernel, files[2], open, file, m.log); err != nil {
		return nil, fmt.Errorf("%s: %w", m.record.Dir, err)
	}
	return func() *Mount {
		if err := m.folder.write(m.record); err != nil {
			m.log.Warn("the mount is still listed with its earlier process", "error", err)
		}
		m.start()
		heir.Start()
		m.live.Resume()
		return m
	}, nil
}
