package attach

import (
	"cmp"
	"path/filepath"
	"strings"
	"sync"

	"github.com/coppicefs/coppice/fuse"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/vfs"
)

// findingLoop keeps this process's attachments from racing for a free loop device, which losetup would have to retry.
var findingLoop sync.Mutex

type loopDriver struct {
	folder *folder
	device device
	mount  *fuse.Mount
}

// keptOpen is a session that outlasts its mount.
type keptOpen struct{ vfs.FileSystem }

func (keptOpen) Close() error { return nil }

func (a *Attachment) openForFUSE(cache vfs.Cache) (vfs.FileSystem, error) {
	a.fuseCache.Store(&cache)
	return keptOpen{a.session}, nil
}

func (a *Attachment) connectLoop() error {
	if err := kernel.CheckLoop(); err != nil {
		return errs.New(vfs.ErrNoSpace, "there is no free device: %w", err)
	}
	opts := fuse.Options{Source: a.info.Ref, Lean: true, Log: a.opts.Log}
	mount, err := fuse.New(filepath.Dir(a.folder.image()), a.openForFUSE, opts)
	if err != nil {
		return err
	}
	driver := &loopDriver{folder: a.folder, mount: mount}
	a.driver = driver

	args := []string{"--find", "--show", "--direct-io=on", "--partscan", "--sector-size=512", a.folder.image()}
	if a.info.ReadOnly {
		args = append(args, "--read-only")
	}
	findingLoop.Lock()
	defer findingLoop.Unlock()
	path, err := run("losetup", args...)
	if err != nil && strings.HasPrefix(err.Error(), "losetup failed") {
		return errs.New(vfs.ErrNoSpace, "there is no free device (%w); "+
			"detach another, or give the container the host's /dev", err)
	}
	if err != nil {
		return err
	}
	a.device = device(filepath.Base(path))
	driver.device = a.device
	return nil
}

// resize first makes the kernel ask for the file's size. The kernel ignores the answer if a write ends meanwhile, and
// the device then keeps its old size.
func (l *loopDriver) resize(int64) error {
	if _, err := run("stat", l.folder.image()); err != nil {
		return err
	}
	_, err := run("losetup", "--set-capacity", l.device.path())
	return err
}

func (l *loopDriver) release(bool) error {
	return cmp.Or(l.folder.disconnect(l.device), l.mount.Unmount(true))
}
