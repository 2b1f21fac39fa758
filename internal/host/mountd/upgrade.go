package mountd

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/vfs"
)

// An upgrade hands everything to a successor, or nothing:
//
//  1. The daemon suspends all that it serves, and starts the successor with their descriptors and states.
//  2. The successor prepares to serve them, and says so. It has touched neither the kernel nor a server yet, so after
//     any failure up to here the daemon kills it, and resumes.
//  3. The daemon lets go, and hangs up. The successor starts at that, so it also starts if the daemon has died.

const (
	// successorArg follows the address in a successor's arguments.
	successorArg = "successor"
	// successionFormat changes only if an earlier release would misread a succession.
	successionFormat = 1

	// suspendTimeout is how long calls in progress have to finish, and successorTimeout is how long the successor has
	// to get ready. New calls wait for both.
	suspendTimeout, successorTimeout = 5 * time.Second, 10 * time.Second
	// retryDelay keeps an upgrade that nobody asked for, and that fails, from pausing the mounts again and again.
	retryDelay = time.Minute
)

type upgradeRequest struct {
	Program     string
	OnlyIfNewer bool
}

// succession is what a daemon sends its successor. Add fields, and change none.
type succession struct {
	Format   int
	Resident bool
	Items    []item
}

// item is a mount or an attachment, whose descriptors follow those of the item before it.
type item struct {
	IsDevice    bool
	Target      client.Options
	State       []byte
	Descriptors int
}

// readiness is the successor's answer.
type readiness struct{ Refusal string }

// program is the file that a daemon was started from.
type program struct {
	path     string
	modified time.Time
}

func ownProgram() (p program) {
	p.path, _ = os.Executable() // It is only reported.
	if info, err := os.Stat("/proc/self/exe"); err == nil {
		p.modified = info.ModTime()
	}
	return p
}

func (p program) isOlderThan(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.ModTime().After(p.modified)
}

func (d *Daemon) upgrade(call context.Context, r upgradeRequest) (none struct{}, err error) {
	if r.OnlyIfNewer && !d.program.isOlderThan(r.Program) {
		return none, nil
	}
	ctx, cancel := context.WithTimeout(call, suspendTimeout)
	defer cancel()
	for !d.changing.TryLock() {
		if backoff.Sleep(ctx, time.Millisecond) != nil {
			return none, errs.New(vfs.ErrBusy, "the daemon is making a mount or a device; try again")
		}
	}
	defer d.changing.Unlock()
	d.hangUpIfHandedOver()
	if r.OnlyIfNewer && time.Since(d.refusedAt) < retryDelay {
		return none, errors.New("the daemon could not be upgraded a moment ago")
	}
	if err := d.handOver(ctx, r.Program); err != nil {
		d.refusedAt = time.Now()
		d.Log.Warn("cannot upgrade", "program", r.Program, "error", err)
		return none, fmt.Errorf("the daemon goes on as it was, since it cannot be upgraded now: %w", err)
	}
	return none, nil
}

// suspension is what the daemon has suspended.
type suspension struct {
	served []served
	items  []item
	files  []*os.File
}

// suspendAll suspends as much as it can, all at once.
func (d *Daemon) suspendAll(ctx context.Context) (all suspension, err error) {
	var mu sync.Mutex
	var suspending sync.WaitGroup
	for s, target := range d.servedNow() {
		suspending.Go(func() {
			state, files, failure := s.Suspend(ctx)
			_, isDevice := s.(*attach.Attachment)
			mu.Lock()
			defer mu.Unlock()
			err = errors.Join(err, failure)
			if state != nil {
				all.served, all.files = append(all.served, s), append(all.files, files...)
				all.items = append(all.items, item{isDevice, target, state, len(files)})
			}
		})
	}
	suspending.Wait()
	return all, err
}

// handOver needs changing, held for writing. Only the suspension is bound by ctx.
func (d *Daemon) handOver(ctx context.Context, program string) error {
	began := time.Now()
	all, err := d.suspendAll(ctx)
	defer descriptor.CloseAll(all.files)
	var pid int
	var channel io.Closer
	if err == nil {
		pid, channel, err = d.startSuccessor(program, all)
	}
	if err != nil {
		for _, s := range all.served {
			s.Resume()
		}
		return err
	}
	defer channel.Close()
	if d.Succeeded != nil {
		d.Succeeded(pid)
	}
	d.handedOver = true
	d.unlisten.Do(func() { _ = d.listener.Close() }) // The successor has the socket.
	for _, s := range all.served {
		s.Release()
	}
	d.Log.Info("handed everything over", "successor", pid, "program", program, "paused", time.Since(began))
	return nil
}

// startSuccessor returns once a successor is ready. It starts to serve when the caller closes the channel.
func (d *Daemon) startSuccessor(program string, all suspension) (pid int, channel io.Closer, err error) {
	listener, err := descriptor.Copy(d.listener)
	if err != nil {
		return 0, nil, err
	}
	defer listener.Close()
	ours, theirs, err := descriptor.SocketPair()
	if err != nil {
		return 0, nil, err
	}
	cmd := exec.Command(program, DaemonArg, string(d.address), successorArg)
	cmd.Stderr, cmd.ExtraFiles = os.Stderr, append([]*os.File{listener, theirs}, all.files...)
	err = cmd.Start()
	_ = theirs.Close() // The successor has its own.
	if err != nil {
		return 0, nil, errors.Join(err, ours.Close())
	}
	var answer readiness
	err = ours.SetDeadline(time.Now().Add(successorTimeout))
	if err == nil {
		err = gob.NewEncoder(ours).Encode(succession{successionFormat, d.resident, all.items})
	}
	if err == nil {
		err = gob.NewDecoder(ours).Decode(&answer)
	}
	if err == nil && answer.Refusal != "" {
		err = errors.New(answer.Refusal)
	}
	if err != nil {
		_, _, _ = cmd.Process.Kill(), cmd.Wait(), ours.Close() // It must be gone before it can see the hang-up.
		return 0, nil, fmt.Errorf("%s did not take over: %w", program, err)
	}
	return cmd.Process.Pid, ours, nil
}

// succeed takes over from the daemon that started this process. It returns once that has let go, with the functions
// that start each mount and attachment.
func (d *Daemon) succeed() (starts []func(), err error) {
	predecessor, err := descriptor.Conn(descriptor.Inherited(predecessorFD))
	if err != nil {
		return nil, err
	}
	defer func() { _ = predecessor.Close() }()
	var s succession
	if err := gob.NewDecoder(predecessor).Decode(&s); err != nil {
		return nil, err
	}
	d.resident = s.Resident
	if starts, err = d.inheritAll(s); err != nil {
		_ = gob.NewEncoder(predecessor).Encode(readiness{Refusal: err.Error()}) // Exiting is a refusal too.
		return nil, err
	}
	// Either of these fails only if the predecessor has died, and then nobody else can serve.
	_ = gob.NewEncoder(predecessor).Encode(readiness{})
	_, _ = io.Copy(io.Discard, predecessor)
	return starts, nil
}

func (d *Daemon) inheritAll(s succession) (starts []func(), err error) {
	if s.Format > successionFormat {
		return nil, errors.New("it is of an earlier release, which cannot read this one's state")
	}
	fd := firstInheritedFD
	for _, it := range s.Items {
		var files []*os.File
		for range it.Descriptors {
			files = append(files, descriptor.Inherited(fd))
			fd++
		}
		start, err := d.inherit(it, files)
		if err != nil {
			return nil, err
		}
		starts = append(starts, start)
	}
	return starts, nil
}

func (d *Daemon) inherit(it item, files []*os.File) (start func(), err error) {
	c, err := client.New(it.Target)
	if err != nil {
		return nil, err
	}
	if it.IsDevice {
		startDevice, err := attach.Inherit(c, it.State, files, d.Log)
		return func() {
			made := startDevice()
			d.hold(made, it.Target, made.Stop)
		}, err
	}
	startMount, err := inheritMount(c, it.State, files)
	return func() {
		made := startMount()
		d.hold(made, it.Target, made.Close)
	}, err
}
