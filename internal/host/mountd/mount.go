package mountd

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/vfs"
)

// Mount is a mount that this process serves.
type Mount struct {
	record   Record
	client   *client.Client
	log      *slog.Logger
	logFile  logWriter
	session  *remote.Session
	cache    vfs.Cache
	live     *fuse.Mount
	folder   folder
	listener *net.UnixListener
	stopped  atomic.Pointer[stoppedView] // set from when its own server says that it is stopping until it is back
	done     chan struct{}

	mu         sync.Mutex // held while the mount is being ended, and while it is suspended
	closed     bool       // it was left dead, so its folder stays
	handedOver atomic.Bool
}

// Serve makes a mount, and returns once it is usable. Only that wait is bound by ctx. If log is nil, the mount logs to
// a file in its folder.
func Serve(ctx context.Context, c *client.Client, spec Spec, log *slog.Logger) (*Mount, error) {
	if err := spec.complete(); err != nil {
		return nil, err
	}
	m := newMount(c, Record{Spec: spec, Lease: remote.NewLease()}, log)
	opts, err := m.sessionOptions()
	if err != nil {
		return nil, err
	}
	earlier, replaces := Find(spec.Dir)
	if replaces {
		if err := m.displace(ctx, earlier); err != nil {
			return nil, err
		}
	}
	m.live, err = fuse.New(spec.Dir, func(cache vfs.Cache) (_ vfs.FileSystem, err error) {
		m.cache = cache
		m.session, err = remote.Open(ctx, m.dial, opts, cache)
		return m.fileSystem(), err
	}, fuse.Options{
		Source: spec.Ref, Privileged: spec.Privileged, NoExec: spec.NoExec, OverFiles: spec.OverFiles,
		Temporary: spec.View != nil, Log: m.log,
	})
	if err != nil {
		return nil, err
	}
	if f, err := earlier.open(); err == nil {
		f.remove()
		f.close()
	}
	m.record.Unwritable = m.session.ReadOnly()
	if err := m.publish(ctx); err != nil {
		return nil, errors.Join(err, m.live.Unmount(true))
	}
	m.start()
	return m, nil
}

func (s *Spec) complete() (err error) {
	s.Patience = cmp.Or(s.Patience, remote.DefaultPatience)
	switch {
	case s.Patience < 0:
		return errs.New(vfs.ErrInvalid, "the patience must not be negative")
	case s.Dir == "":
		return errs.New(vfs.ErrInvalid, "the mount point is empty")
	}
	if s.Dir, err = mountpoint.Canonical(s.Dir); err != nil {
		return err
	}
	return checkUTF8(s.Dir)
}

// checkUTF8 refuses paths that JSON could not carry.
func checkUTF8(paths ...string) error {
	for _, path := range paths {
		if !utf8.ValidString(path) {
			return errs.New(vfs.ErrInvalid, "%q is not UTF-8; choose another directory", path)
		}
	}
	return nil
}

func newMount(c *client.Client, record Record, log *slog.Logger) *Mount {
	m := &Mount{record: record, client: c, log: log, done: make(chan struct{})}
	m.record.PID = os.Getpid()
	if log == nil {
		m.log = slog.New(slog.NewTextHandler(&m.logFile, nil)).With("dir", record.Dir)
	}
	return m
}

func (m *Mount) sessionOptions() (opts remote.Options, err error) {
	r := m.record
	host, _ := os.Hostname() // The name only helps people to find the mount.
	opts = remote.Options{
		Lease: r.Lease, ReadOnly: r.ReadOnly, Exclusive: r.Exclusive, Force: r.Force, Patience: r.Patience, Log: m.log,
		Holder: machine.Holder(host, r.Dir, ""), Machine: machine.Mount(r.Dir),
		Server: m.client.Server(), CacheDir: r.CacheDir, CacheSize: r.CacheSize,
	}
	if r.DataDir != "" {
		opts.Holder, opts.Machine = machine.Holder("", r.Dir, r.Node), machine.Server(r.Node)
	}
	if r.View != nil {
		opts.Holder, opts.Machine = machine.Holder(host, r.View.At, ""), cmp.Or(r.View.Machine, opts.Machine)
	}
	opts.Ref, err = vfs.ParseRef(r.Ref)
	return opts, err
}

func (m *Mount) dial(ctx context.Context) (net.Conn, error) {
	if keys := m.record.TryKeys; keys != "" {
		ctx = client.WithinTries(ctx, keys)
	}
	conn, err := m.client.DialMount(ctx)
	if err == nil && m.stopped.Swap(nil) != nil {
		m.cache.InvalidateInode(vfs.Root)
	}
	return conn, err
}

// displace leaves the earlier mount at this one's directory dead, if it is of no more use. It ends that mount's lease,
// which might keep this one out.
func (m *Mount) displace(ctx context.Context, earlier Record) error {
	if earlier.IsServed(ctx) {
		serverHasGone := m.record.DataDir != "" && earlier.DataDir != "" && isDown(earlier.DataDir)
		failure := earlier.Err(ctx)
		if errors.Is(failure, localrpc.ErrUnresponsive) || failure == nil && !serverHasGone {
			return errs.New(vfs.ErrBusy, "%s is busy: %s is already mounted there", earlier.Dir, earlier.Ref)
		}
		if err := earlier.Close(ctx); err != nil {
			m.log.Warn("the mount that is being replaced did not end cleanly", "error", err)
		}
	}
	if ref, err := vfs.ParseRef(earlier.Ref); err == nil && earlier.DataDir == "" { // A server ends its own leases.
		remote.Abandon(ctx, m.dial, ref, earlier.Lease)
	}
	return nil
}

// publish makes the folder through which other processes find the mount.
func (m *Mount) publish(ctx context.Context) (err error) {
	if m.folder, err = makeFolder(m.record.Dir); err != nil {
		return err
	}
	m.record.Folder = m.folder.path
	m.listener, err = localrpc.Listen(ctx, m.folder.stablePath(), socket.Control)
	if err == nil {
		if err = m.folder.write(m.record); err != nil {
			_ = m.listener.Close() // Nobody has been told of it.
		}
	}
	if err != nil {
		m.folder.remove()
		m.folder.close()
	}
	return err
}

// start runs what goes on beside the mount, until this process no longer serves it.
func (m *Mount) start() {
	m.logFile.open(m.folder)
	answered := m.serveControl()
	if m.record.DataDir != "" {
		go m.closeOnceAbandoned()
	}
	if m.record.View != nil {
		go m.unmountOnceOrphaned()
	}
	go func() {
		defer close(m.done)
		<-m.live.Done()
		m.mu.Lock()
		if !m.closed && !m.handedOver.Load() {
			m.folder.remove()
		}
		_ = m.listener.Close() // A handover has closed it already.
		m.mu.Unlock()
		<-answered
		m.folder.close()
		m.logFile.close()
	}()
}

// Record describes the mount.
func (m *Mount) Record() Record { return m.record }

// Err returns why every call to the mount fails, or nil if it has not ended.
func (m *Mount) Err() error { return m.session.Err() }

// Done is closed once this process no longer serves the mount, and has answered whoever unmounted it.
func (m *Mount) Done() <-chan struct{} { return m.done }

var errHandedOver = errors.New("the mount has been handed to another process")

// Unmount is like fuse.Mount.Unmount. Unless the mount stays, it returns only once Done is closed, so the process may
// then exit.
func (m *Mount) Unmount(force bool) error {
	err := m.unmount(force)
	select {
	case <-m.live.Done():
		<-m.done
	default:
	}
	return err
}

func (m *Mount) unmount(force bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.handedOver.Load() {
		return errHandedOver
	}
	if m.ownServerIsDown() && m.Err() == nil {
		if force {
			m.session.Detach()
		} else if m.session.Unsynced() {
			return errs.New(vfs.ErrBusy, "%s is busy: its last writes are not durable until its server starts again",
				m.record.Dir)
		}
	}
	return m.live.Unmount(force)
}

// Close makes the mount's writes durable, and leaves it dead in the tree.
func (m *Mount) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.session.Connected() && !m.session.Unsynced() { // There is nothing for which to wait.
		m.session.Detach()
	}
	return m.close()
}

// close is Close for a caller that holds mu.
func (m *Mount) close() error {
	if m.handedOver.Load() {
		return errHandedOver
	}
	if m.closed || m.live.Dir() == "" {
		return m.live.Unmount(true)
	}
	m.closed = true
	err := m.live.Disconnect()
	if err == nil {
		record := m.record
		record.Closed = true
		_ = m.folder.write(record) // Without this, an unmount only warns of a loss that there was not.
	}
	_ = m.listener.Close() // Whoever asked for this must find that the mount is no longer served.
	return err
}

// logWriter writes to the log in a mount's folder, and to standard error while there is none.
type logWriter struct{ file atomic.Pointer[os.File] }

func (w *logWriter) open(f folder) {
	if file, err := f.openLog(); err == nil {
		w.file.Store(file)
	}
}

func (w *logWriter) close() {
	if file := w.file.Swap(nil); file != nil {
		_ = file.Close() // A log is not synced.
	}
}

func (w *logWriter) Write(p []byte) (int, error) { return cmp.Or(w.file.Load(), os.Stderr).Write(p) }
