package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// serverTimeout is how long a detach waits for a server that is away.
const serverTimeout = 3 * time.Second

// Detach unmounts any ext4 and removes the device, and returns nil only if every write to it is durable. It fails with
// vfs.ErrBusy while the device is in use or no server answers. If forced it goes on, and answers only for the writes
// that returned before the call: users of the device get errors, and with no server what was not flushed is lost.
func (a *Attachment) Detach(force bool) error {
	if force {
		go a.failWithoutServer()
	} else if !a.info.ReadOnly && a.serverIsAway() {
		return errs.New(vfs.ErrBusy, "no server answers, so the last writes to %s cannot be made durable",
			a.info.Device)
	}
	a.deviceMu.Lock()
	defer a.deviceMu.Unlock()
	if a.isDone() {
		return a.outcome
	}
	return a.tearDown(!force)
}

// Stop is for a process that must exit. It is a forced Detach, except that a mounted ext4 stays in place and fails every
// call, so that nothing is written to the directory beneath. The next Attach or Detach there clears it.
func (a *Attachment) Stop() error {
	root := a.ext4.openRoot()
	if root == nil {
		return a.Detach(true)
	}
	defer root.Close()
	go a.failWithoutServer()
	resume, lost := a.pause()
	if lost != nil {
		a.deviceMu.Lock()
		resume = a.deviceMu.Unlock
	}
	defer resume()
	if a.isDone() {
		return a.outcome
	}
	failure := a.session.Err() // This comes first, since closing the session ends it too.
	lost = cmp.Or(failure, a.session.Close(), lost)
	if lost != nil && !a.info.ReadOnly {
		a.outcome = fmt.Errorf("the last writes to %s may not be durable: %w", a.opts.Dir, lost)
	}
	err := shutDownExt4(root)
	_ = a.folder.listener.Close() // Other processes now find the attachment dead.
	a.folder.unlock()
	close(a.done)
	return cmp.Or(a.outcome, err)
}

func (a *Attachment) isDone() bool {
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

func (a *Attachment) serverIsAway() bool {
	ctx, cancel := context.WithTimeout(context.Background(), serverTimeout)
	defer cancel()
	return a.session.AwaitServer(ctx) != nil && a.session.Err() == nil
}

// failWithoutServer fails the session as soon as no server answers, so that a forced detach never waits for one.
func (a *Attachment) failWithoutServer() {
	for a.session.Err() == nil {
		if a.serverIsAway() {
			a.session.Fail(errors.New("it was detached by force while no server answered"))
		}
		time.Sleep(watchInterval)
	}
}

// tearDown removes as much of the attachment as has been made. The caller holds deviceMu.
func (a *Attachment) tearDown(onlyIfIdle bool) error {
	var lost error
	inUse := false
	if a.folder.owns(a.device) {
		if err := a.unmountExt4(!onlyIfIdle); err != nil {
			return err
		}
		if !onlyIfIdle {
			inUse = a.device.requireIdle() != nil
		} else if err := retryBriefly(a.device.requireIdle); err != nil && a.ext4 != "" {
			return fmt.Errorf("%s is unmounted, but %w", a.opts.Dir, err)
		} else if err != nil {
			return err
		}
		if !a.info.ReadOnly { // This comes last, since a user that has just gone may have left writes behind.
			lost = a.device.writeBack()
		}
	}
	if a.info.ReadOnly { // There are no writes for which to wait.
		go a.failWithoutServer()
	}
	if a.driver != nil {
		lost = cmp.Or(a.driver.release(inUse), lost)
	}
	failure := a.session.Err() // This comes first, since closing the session ends it too.
	lost = cmp.Or(failure, a.session.Close(), lost)
	a.folder.remove()
	if lost != nil && !a.info.ReadOnly {
		a.outcome = fmt.Errorf("%s is detached, but its last writes may not be durable: %w", a.info.Device, lost)
	}
	close(a.done)
	return a.outcome
}

func (a *Attachment) unmountExt4(force bool) error {
	if a.ext4 == "" {
		return nil
	}
	if !force {
		if err := retryBriefly(a.device.requireClosed); err != nil {
			return err
		}
	}
	a.ext4.thaw() // A frozen file system would outlast its mount.
	return a.ext4.unmount(force)
}
