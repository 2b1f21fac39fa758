package mountd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/socket"
	"github.com/coppicefs/coppice/vfs"
)

// This file is what differs for a server's own mount. Its server is on this machine, so the mount can tell that the
// server is not running, and a person may have stopped it for good.

// isDown reports whether no server is listening in a data directory.
func isDown(dataDir string) bool {
	conn, err := socket.Dial(context.Background(), dataDir, socket.Control)
	if err == nil {
		_ = conn.Close() // Nothing was sent.
	}
	return isAbsent(err)
}

func (m *Mount) ownServerIsDown() bool {
	return m.record.DataDir != "" && !m.session.Connected() && isDown(m.record.DataDir)
}

// CleanEndFile returns the file by which a server learns that one of its mounts ended, while it was down, with every
// write durable.
func CleanEndFile(dataDir string, lease uint64) string {
	return filepath.Join(dataDir, fmt.Sprintf("mount-%x.ended", lease))
}

// stoppedView is the root of a mount as its server left it.
type stoppedView struct {
	root  vfs.Attr
	usage vfs.Usage
	bare  bool // the root has no extended attributes
}

func (m *Mount) settle() error {
	if dir := m.live.Dir(); dir != "" && !m.record.Unwritable {
		mountpoint.WriteBack(dir)
	}
	if m.session.Unsynced() {
		if err := m.session.Sync(); err != nil {
			return err
		}
	}
	if m.record.Node != "" { // A cluster's disks go on changing.
		return nil
	}
	root, err := m.session.Stat(vfs.Root)
	if err != nil {
		return err
	}
	usage, err := m.session.Usage()
	if err != nil {
		return err
	}
	xattrs, err := m.session.Xattrs(vfs.Root)
	if err != nil {
		return err
	}
	m.stopped.Store(&stoppedView{root: root, usage: usage, bare: len(xattrs) == 0})
	return nil
}

// fileSystem returns what the kernel's requests go to.
func (m *Mount) fileSystem() vfs.FileSystem {
	if m.record.DataDir == "" {
		return m.session
	}
	return ownFileSystem{m.session, m}
}

// ownFileSystem still describes its root after its server has stopped, so that neither a listing of the folder above
// nor df has to wait.
type ownFileSystem struct {
	*remote.Session
	m *Mount
}

// view returns nil unless the server has stopped, and the mount has changed nothing since it was told.
func (f ownFileSystem) view() *stoppedView {
	view := f.m.stopped.Load()
	if view == nil || f.Connected() || f.Unsynced() || f.Err() != nil {
		return nil
	}
	return view
}

func (f ownFileSystem) Stat(ino vfs.Ino) (vfs.Attr, error) {
	if view := f.view(); view != nil && ino == vfs.Root {
		return view.root, nil
	}
	return f.Session.Stat(ino)
}

func (f ownFileSystem) Usage() (vfs.Usage, error) {
	if view := f.view(); view != nil {
		return view.usage, nil
	}
	return f.Session.Usage()
}

func (f ownFileSystem) Xattr(ino vfs.Ino, name string) ([]byte, error) {
	if view := f.view(); view != nil && view.bare && ino == vfs.Root {
		return nil, vfs.ErrNoXattr
	}
	return f.Session.Xattr(ino, name)
}

func (f ownFileSystem) Xattrs(ino vfs.Ino) ([]string, error) {
	if view := f.view(); view != nil && view.bare && ino == vfs.Root {
		return nil, nil
	}
	return f.Session.Xattrs(ino)
}

// Sync does not wait for a server that is down if every change is durable, since sync(2) and umount(2) call it.
func (f ownFileSystem) Sync() error {
	if f.Err() == nil && !f.Unsynced() && f.m.ownServerIsDown() {
		return nil
	}
	return f.Session.Sync()
}

// Close does not wait to say goodbye to a server that is down, and leaves it a file instead.
func (f ownFileSystem) Close() error {
	r := f.m.record
	down := !f.m.handedOver.Load() && f.m.ownServerIsDown()
	if down && !f.Unsynced() {
		f.Detach()
	}
	err := f.Session.Close()
	if down && err == nil {
		_ = os.WriteFile(CleanEndFile(r.DataDir, r.Lease), nil, 0o600) // Without it, the server reports a crash.
	}
	return err
}

// closeOnceAbandoned closes the mount if its server has been down for longer than the patience, and closing it would
// disturb nobody. Its calls fail by then in any case, and the server's next start mounts it again.
func (m *Mount) closeOnceAbandoned() {
	const longestInterval = 5 * time.Second
	tick := time.NewTicker(min(max(m.record.Patience/4, 10*time.Millisecond), longestInterval))
	defer tick.Stop()
	for lastSeen := time.Now(); ; {
		select {
		case <-tick.C:
		case <-m.live.Done():
			return
		}
		if !m.ownServerIsDown() {
			lastSeen = time.Now()
		} else if time.Since(lastSeen) > m.record.Patience {
			m.closeIfUnwanted()
		}
	}
}

func (m *Mount) closeIfUnwanted() {
	_, err := os.Stat(m.record.DataDir)
	mayReplay := m.session.Unsynced() && m.Err() == nil && !errors.Is(err, fs.ErrNotExist)
	if dir := m.live.Dir(); dir == "" || mayReplay || mountpoint.InUse(dir) {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.handedOver.Load() || !m.ownServerIsDown() {
		return
	}
	m.log.Info("the server is down and nothing uses the mount, so it is closed until the server starts")
	m.session.Detach()
	if err := m.close(); err != nil {
		m.log.Error("the last writes to a mount are not durable", "error", err)
	}
}
