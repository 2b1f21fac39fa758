package mountd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/descriptor"
	"github.com/coppicefs/coppice/internal/host/localrpc"
)

// DaemonArg, as the program's first argument, must make it call Daemon.ServeInherited with the other arguments.
const DaemonArg = "host-daemon"

// These are the descriptors with which a daemon is started. Only a successor has more than the first.
const (
	listenerFD = 3 + iota
	predecessorFD
	firstInheritedFD
)

// linger is how long a daemon with nothing to serve waits for something.
const linger = 2 * time.Second

const (
	mountMethod   localrpc.Method[MountRequest, Record]       = "/coppice.local.Daemon/Mount"
	attachMethod  localrpc.Method[DeviceRequest, attach.Info] = "/coppice.local.Daemon/Attach"
	statusMethod  localrpc.Method[struct{}, Status]           = "/coppice.local.Daemon/Status"
	upgradeMethod localrpc.Method[upgradeRequest, struct{}]   = "/coppice.local.Daemon/Upgrade"
)

// MountRequest holds the arguments of Serve.
type MountRequest struct {
	Target client.Options
	Spec   Spec
}

// DeviceRequest holds the arguments of attach.Attach.
type DeviceRequest struct {
	Target  client.Options
	Ref     string
	Options attach.Options
}

// Status describes a daemon.
type Status struct {
	PID     int    `json:"pid"`
	Program string `json:"program"`
	Version string `json:"version"`
	Log     string `json:"log"`
	// Mounts lists directories, and Devices lists the paths of devices.
	Mounts  []string `json:"mounts"`
	Devices []string `json:"devices"`
}

// served is a mount or an attachment. Its methods are documented on attach.Attachment.
type served interface {
	Suspend(context.Context) (state []byte, files []*os.File, err error)
	Resume()
	Release()
	Done() <-chan struct{}
}

// Daemon serves the mounts and attachments of one user of a host.
type Daemon struct {
	// Explain words an error for the user, since the error's type does not reach the caller.
	Explain func(client.Options, error) error
	Version string
	Log     *slog.Logger
	// Succeeded, if set, is called with the process that takes over, before this one lets go.
	Succeeded func(pid int)

	address  address
	listener *net.UnixListener
	program  program
	resident bool // it stays when it has nothing to serve
	life     context.Context
	holding  sync.WaitGroup
	unlisten sync.Once

	changing   sync.RWMutex // held for reading while something is being made, and for writing through an upgrade
	handedOver bool
	refusedAt  time.Time // when an upgrade that nobody asked for last failed

	mu      sync.Mutex
	targets map[served]client.Options
	users   int         // all that it serves, and open connections
	idle    *time.Timer // runs while there are no users, and stops the daemon
}

// Run is the host's daemon until ctx ends, or until a successor has taken over. It calls ready once it is listening.
func (d *Daemon) Run(ctx context.Context, ready func()) (err error) {
	if d.address, err = findAddress(); err != nil {
		return err
	}
	listener, err := d.address.claim(ctx)
	if err != nil {
		return err
	}
	if listener == nil {
		return errors.New("a daemon is running already; 'coppice daemon status' describes it")
	}
	if d.listener, err = descriptor.Listener(listener); err != nil {
		return err
	}
	d.resident = true
	d.begin(ctx)
	ready()
	return d.serve()
}

// ServeInherited is like Run, for a process that a command or an earlier daemon has started. Unless it succeeds a
// daemon that Run started, it also returns once it has had nothing to serve for a while.
func (d *Daemon) ServeInherited(ctx context.Context, args []string) (err error) {
	if len(args) == 0 {
		return fmt.Errorf("%s is not for people to run; use 'coppice daemon run'", DaemonArg)
	}
	d.address = address(args[0])
	if d.listener, err = descriptor.Listener(descriptor.Inherited(listenerFD)); err != nil {
		return err
	}
	var starts []func()
	if slices.Contains(args[1:], successorArg) {
		if starts, err = d.succeed(); err != nil {
			return err
		}
	}
	d.begin(ctx)
	for _, start := range starts {
		start()
	}
	return d.serve()
}

func (d *Daemon) begin(ctx context.Context) {
	d.life, d.program, d.targets = ctx, ownProgram(), map[served]client.Options{}
	d.idle = time.AfterFunc(linger, func() {
		if !d.resident {
			d.stopListening()
		}
	})
	context.AfterFunc(ctx, d.stopListening)
}

func (d *Daemon) serve() error {
	server := localrpc.Server{OnConnection: d.countUsers}
	mountMethod.Handle(&server, explained(d, d.mount, func(r MountRequest) client.Options { return r.Target }))
	attachMethod.Handle(&server, explained(d, d.attach, func(r DeviceRequest) client.Options { return r.Target }))
	statusMethod.Handle(&server, d.status)
	upgradeMethod.Handle(&server, d.upgrade)
	defer d.startGuard()()
	defer d.holding.Wait()
	return server.Serve(d.life, d.listener)
}

// explained wraps a handler that makes something, so that it words its errors and no upgrade runs meanwhile.
func explained[Request, Response any](
	d *Daemon, handle func(context.Context, Request) (Response, error), target func(Request) client.Options,
) func(context.Context, Request) (Response, error) {
	return func(ctx context.Context, r Request) (Response, error) {
		d.changing.RLock()
		defer d.changing.RUnlock()
		d.hangUpIfHandedOver()
		response, err := handle(ctx, r)
		if err != nil {
			err = d.Explain(target(r), err)
		}
		return response, err
	}
}

// hangUpIfHandedOver ends a call with no answer if there is a successor. The caller then calls that one. It needs
// changing.
func (d *Daemon) hangUpIfHandedOver() {
	if d.handedOver {
		panic(http.ErrAbortHandler)
	}
}

func (d *Daemon) stopListening() {
	d.changing.RLock() // A successor may be about to take the socket.
	defer d.changing.RUnlock()
	d.unlisten.Do(func() {
		d.address.remove()
		_ = d.listener.Close() // Callers that were queued start another daemon.
	})
}

func (d *Daemon) countUsers(change int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users += change
	if d.users == 0 {
		d.idle.Reset(linger)
	} else {
		d.idle.Stop()
	}
}

// mount makes a mount, and removes it again if the caller has gone by then, since nobody would know of it.
func (d *Daemon) mount(call context.Context, r MountRequest) (Record, error) {
	c, err := client.New(r.Target)
	if err != nil {
		return Record{}, err
	}
	made, err := Serve(call, c, r.Spec, nil)
	if err != nil {
		return Record{}, err
	}
	if err := call.Err(); err != nil {
		return Record{}, errors.Join(err, made.Unmount(true))
	}
	d.hold(made, r.Target, made.Close)
	return made.Record(), nil
}

// attach is like mount, for a device.
func (d *Daemon) attach(call context.Context, r DeviceRequest) (attach.Info, error) {
	c, err := client.New(r.Target)
	if err != nil {
		return attach.Info{}, err
	}
	r.Options.Log = d.Log.With("ref", r.Ref)
	made, err := attach.Attach(call, c, r.Ref, r.Options)
	if err != nil {
		return attach.Info{}, err
	}
	if err := call.Err(); err != nil {
		return attach.Info{}, errors.Join(err, made.Detach(true))
	}
	d.hold(made, r.Target, made.Stop)
	return made.Info(), nil
}

// hold keeps the daemon running for as long as it serves something, and calls end if the daemon is told to stop.
func (d *Daemon) hold(s served, target client.Options, end func() error) {
	d.countUsers(1)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.targets[s] = target
	d.holding.Go(func() {
		defer d.countUsers(-1)
		select {
		case <-s.Done():
		case <-d.life.Done():
			if err := end(); err != nil {
				d.Log.Error("cannot end a mount or a device cleanly", "error", err)
			}
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.targets, s)
	})
}

func (d *Daemon) servedNow() map[served]client.Options {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.targets)
}

func (d *Daemon) status(context.Context, struct{}) (Status, error) {
	status := Status{
		PID: os.Getpid(), Program: d.program.path, Version: d.Version, Mounts: []string{}, Devices: []string{},
	}
	if !d.resident {
		status.Log = d.address.log()
	}
	for s := range d.servedNow() {
		switch s := s.(type) {
		case *Mount:
			status.Mounts = append(status.Mounts, s.record.Dir)
		case *attach.Attachment:
			status.Devices = append(status.Devices, s.Info().Device)
		}
	}
	slices.Sort(status.Mounts)
	slices.Sort(status.Devices)
	return status, nil
}
