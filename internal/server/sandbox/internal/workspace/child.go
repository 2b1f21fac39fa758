package workspace

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
	"github.com/coppicefs/coppice/vfs"
)

const (
	// childName is the only argument of a child.
	childName = "coppice-workspace"
	socketFD  = 3
	nobody    = 65534
	// guestTimeout is how long a guest may take to confirm a flush that a pause or a resume needs.
	guestTimeout = time.Minute
)

// A child is this program again. It runs from init, so that any program can be a host without knowing of this.
func init() {
	if len(os.Args) != 1 || os.Args[0] != childName {
		return
	}
	c := &child{
		link: &link{flushes: map[uint64]chan struct{}{}}, failed: make(chan error, 1),
		log: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
	go func() { c.fail(c.serveParent()) }()
	if err := errors.Join(<-c.failed, c.closeSession()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// state is what is stored with a guest's memory. It may be read by a later release, so add fields, and change none.
type state struct {
	Relay fuse.RelayState
	// Cached is all that the guest's kernel may have cached.
	Cached []vfs.Notice
}

type child struct {
	log     *slog.Logger
	failed  chan error // takes the reason to exit, which is nil if the parent has asked for that
	sockets socketClient
	link    *link
	relay   *fuse.Relay
	cached  []vfs.Notice // what the guest's kernel has from an earlier session

	mu      sync.Mutex // held while the session is set or closed
	session *remote.Session
}

func (c *child) fail(err error) {
	select {
	case c.failed <- err:
	default:
	}
}

func (c *child) closeSession() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return nil
	}
	return c.session.Close()
}

// confine makes the root a directory that has been removed, and gives up every privilege.
func confine() error {
	empty, err := os.MkdirTemp("", childName)
	if err != nil {
		return err
	}
	if err := errors.Join(os.Chdir(empty), os.Remove(empty)); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	return errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody))
}

// serveParent answers calls until the parent closes its end.
func (c *child) serveParent() error {
	if err := confine(); err != nil {
		return fmt.Errorf("give up privileges: %w", err)
	}
	parent, err := connOf(socketFD)
	if err != nil {
		return err
	}
	c.sockets.parent = parent.(*net.UnixConn)
	calls, answers := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	for next := (call{}); calls.Decode(&next) == nil; next = (call{}) {
		var a answer
		var err error
		switch {
		case next.Open != nil:
			err = c.open(*next.Open)
		case next.Connect:
			err = c.connect()
		case next.Suspend:
			a.Suspended, err = c.suspend()
		case next.Resume:
			c.relay.Resume()
		case next.CloseFiles:
			err = c.relay.CloseFiles()
		}
		if err != nil {
			a = answer{Error: err.Error()}
		}
		if err := answers.Encode(a); err != nil {
			return err
		}
	}
	return nil
}

func (c *child) open(spec Spec) (err error) {
	opts := remote.Options{
		Ref: spec.Ref, ReadOnly: spec.ReadOnly, Holder: spec.Holder, Machine: spec.Machine, Log: c.log,
	}
	c.relay, err = fuse.NewRelay(func(cache vfs.Cache) (_ vfs.FileSystem, err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.session, err = remote.Open(context.Background(), c.sockets.dialer(toDisk), opts, cache)
		return c.session, err
	}, c.link, c.log)
	if err != nil || spec.State == nil {
		return err
	}
	var was state
	if err := gob.NewDecoder(bytes.NewReader(spec.State)).Decode(&was); err != nil {
		return fmt.Errorf("read its stored state: %w", err)
	}
	c.cached = was.Cached
	var earlier vfs.FileSystem
	err = c.relay.Restore(was.Relay, sync.OnceValue(func() vfs.FileSystem {
		earlier = c.openEarlier(spec)
		return earlier
	}))
	if earlier != nil {
		_ = earlier.Close() // It was only read.
	}
	return err
}

// openEarlier returns a session on the checkpoint that was made with the state, or nil.
func (c *child) openEarlier(spec Spec) vfs.FileSystem {
	if spec.Earlier == (vfs.Ref{}) {
		return nil
	}
	opts := remote.Options{Ref: spec.Earlier, ReadOnly: true, Holder: spec.Holder, Log: c.log}
	session, err := remote.Open(context.Background(), c.sockets.dialer(toEarlier), opts, noCache{})
	if err != nil {
		c.log.Warn("open files that the disk has lost will be stale", "checkpoint", spec.Earlier, "error", err)
		return nil
	}
	return session
}

type noCache struct{}

func (noCache) InvalidateInode(vfs.Ino)        {}
func (noCache) InvalidateName(vfs.Ino, string) {}

func (c *child) connect() error {
	conn, err := c.sockets.ask(toGuest)
	if err != nil {
		return err
	}
	c.link.conn.Store(guest.Buffered(conn))
	requests := make(chan []byte, maxQueued)
	go func() { c.fail(fmt.Errorf("read from the guest: %w", c.link.receive(requests))) }()
	go func() {
		for request := range requests {
			if err := c.relay.Serve(request); err != nil {
				c.fail(err)
				return
			}
		}
	}()
	c.relay.Invalidate(c.cached)
	c.cached = nil
	return c.link.flush(guest.KindFlushNotifications, guestTimeout)
}

func (c *child) suspend() (s Suspended, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), remote.DefaultPatience)
	defer cancel()
	if err := c.relay.Suspend(ctx); err != nil {
		return s, err
	}
	// A session that is stale has lost no change.
	if err := c.session.Sync(); err != nil && !errors.Is(err, vfs.ErrStale) {
		return s, fmt.Errorf("its last changes cannot be made durable: %w", err)
	}
	var now state
	if now.Relay, err = c.relay.Export(); err != nil {
		return s, err
	}
	now.Cached = c.session.Cached()
	if err := c.link.flush(guest.KindFlushReplies, guestTimeout); err != nil {
		return s, err
	}
	var encoded bytes.Buffer
	err = gob.NewEncoder(&encoded).Encode(now)
	return Suspended{encoded.Bytes(), len(now.Relay.Files) > 0}, err
}
