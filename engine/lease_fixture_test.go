package engine_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/session"
	"github.com/coppicefs/coppice/vfs"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// host is a server with the disk "a", whose power can fail. Its clients are real, and its clock is not.
type host struct {
	engine.Simulated
	t *testing.T

	mu      sync.Mutex
	up      *engine.Engine // nil while it is down
	conns   []net.Conn
	serving sync.WaitGroup
	mounts  []*mount
}

func simulate(t *testing.T, test func(*testing.T, *host)) {
	synctest.Test(t, func(t *testing.T) {
		h := &host{Simulated: engine.NewSimulated(t), t: t}
		h.up = h.Engine
		must(h.Create(t.Context(), "a", engine.CreateOptions{}))
		defer func() {
			for _, m := range h.mounts {
				_ = m.Close() // some tests leave it failed
			}
			h.cut()
			h.serving.Wait()
		}()
		test(t, h)
	})
}

func (h *host) cut() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, conn := range h.conns {
		_ = conn.Close()
	}
	h.up, h.conns = nil, nil
}

// crash keeps the given share of what was not synced.
func (h *host) crash(percent int) {
	h.cut()
	h.LosePower(percent)
	h.restart()
}

func (h *host) restart() {
	h.serving.Wait()
	h.Start()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.up = h.Engine
}

func (h *host) local() *engine.Files {
	return must(h.OpenFiles(h.t.Context(), engine.Ref{Disk: "a"}, engine.OpenOptions{Holder: "a local"}))
}

func (h *host) disk() engine.Disk { return must(h.Disk(h.t.Context(), "a")) }

// mount is a client, with the network to it and the kernel above it.
type mount struct {
	vfs.FileSystem
	h     *host
	token string
	// While it is apart, nothing gets through either way. While it is deaf, only its requests do.
	apart, deaf atomic.Bool
	sent        atomic.Int64 // packets
	received    atomic.Int64 // bytes

	mu      sync.Mutex
	dropped map[engine.Notice]bool
	dirty   map[engine.Ino]func() // writes a mapped page back, as a kernel does before it drops the page
}

func (h *host) tryMount(token string, opts remote.Options) (m *mount, err error) {
	m = &mount{h: h, token: token, dropped: map[engine.Notice]bool{}, dirty: map[engine.Ino]func(){}}
	opts.Ref = cmp.Or(opts.Ref, engine.Ref{Disk: "a"})
	opts.Server = cmp.Or(opts.Server, "far")
	if m.FileSystem, err = remote.Opener(h.t.Context(), m.dial, opts)(m); err == nil {
		h.mounts = append(h.mounts, m)
	}
	return m, err
}

func (h *host) mount() *mount { return must(h.tryMount("", remote.Options{Holder: "a mount"})) }

func (m *mount) dial(context.Context) (_ net.Conn, err error) {
	h := m.h
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.up == nil || m.apart.Load() || m.deaf.Load() {
		return nil, errors.New("unreachable")
	}
	access := h.up.Access
	if m.token != "" {
		if access, err = h.up.Authenticate(m.token, ""); err != nil {
			return nil, err
		}
	}
	near, far := net.Pipe()
	h.conns = append(h.conns, near, far)
	h.serving.Go(func() {
		_ = session.Serve(
			context.Background(),
			access,
			&lossy{Conn: counted{far, &m.received}, loses: func() bool { return m.apart.Load() || m.deaf.Load() }},
		)
	})
	return &lossy{Conn: near, loses: func() bool {
		m.sent.Add(1)
		return m.apart.Load()
	}}, nil
}

// counted counts the bytes that are written to it.
type counted struct {
	net.Conn
	bytes *atomic.Int64
}

func (c counted) Write(p []byte) (int, error) {
	c.bytes.Add(int64(len(p)))
	return c.Conn.Write(p)
}

// lossy is silent from its first loss on, as a stream must be.
type lossy struct {
	net.Conn
	loses func() bool
	lost  bool
}

func (l *lossy) Write(p []byte) (int, error) {
	if l.lost = l.loses() || l.lost; l.lost {
		return len(p), nil
	}
	return l.Conn.Write(p)
}

// writeMapped leaves a dirty page at the start of a file.
func (m *mount) writeMapped(f vfs.File, page string) {
	ino := must(f.Stat()).Ino
	m.mu.Lock()
	defer m.mu.Unlock()
	m.dirty[ino] = func() { assert.NoError(m.h.t, f.Write([]byte(page), 0, engine.WriteOptions{Mapped: true})) }
}

func (m *mount) InvalidateInode(ino engine.Ino) {
	m.mu.Lock()
	writeBack := m.dirty[ino]
	delete(m.dirty, ino)
	m.mu.Unlock()
	if writeBack != nil {
		writeBack()
	}
	m.InvalidateName(ino, "")
}

func (m *mount) InvalidateName(dir engine.Ino, name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.dropped[engine.Notice{Ino: dir, Name: name}] = true
}

// hasDropped reports whether it has since it was last asked.
func (m *mount) hasDropped(n engine.Notice) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer delete(m.dropped, n)
	return m.dropped[n]
}

func (m *mount) create(name, content string) vfs.File {
	f, _, err := m.Create(engine.Root, name, engine.Spec{Mode: 0o644})
	require.NoError(m.h.t, err)
	require.NoError(m.h.t, f.Write([]byte(content), 0, engine.WriteOptions{}))
	return f
}

func (m *mount) open(name string) vfs.File {
	return must(m.Open(must(m.Lookup(engine.Root, name)).Ino, true))
}

func content(f io.ReaderAt) string { return string(must(io.ReadAll(io.NewSectionReader(f, 0, 1<<30)))) }

func (h *host) read(name string) string {
	s := h.local()
	defer s.Close()
	return content(must(s.Open(must(s.Resolve(name)).Ino, false)))
}

// meanwhile starts a call that is expected to wait, and returns a function that waits for its outcome.
func meanwhile(call func() error) (outcome func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	synctest.Wait()
	return func() error { return <-done }
}
