package mountd

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/host/supervise"
	"github.com/coppicefs/coppice/internal/socket"
)

// A process for each attachment would take more memory than the server does, and starting it would take longer than
// the rest of attaching. So attachments share a daemon, but only if separate daemons would have had the same view of
// the machine and would have been ended together. The daemon's socket is named for those circumstances.

// DevicesArg, as the program's first argument, must make it call Devices.Serve with the second.
const DevicesArg = "keep-devices"

const (
	socketsDir = "/run/coppice/keepers"
	devicesLog = "/run/coppice/attachments.log"
	// linger is how long a daemon with no attachment waits for another.
	linger = 2 * time.Second
)

const attachMethod localrpc.Method[DeviceRequest, attach.Info] = "/coppice.local.Devices/Attach"

// DeviceRequest holds the arguments of attach.Attach.
type DeviceRequest struct {
	Target  client.Options
	Ref     string
	Options attach.Options
}

// AttachDevice has a daemon make an attachment, and starts the daemon if need be.
func AttachDevice(ctx context.Context, r DeviceRequest) (info attach.Info, err error) {
	if err := kernel.CheckAttach(); err != nil {
		return info, err
	}
	for _, dir := range []string{r.Options.Dir, r.Target.DataDir} {
		if !utf8.ValidString(dir) {
			return info, fmt.Errorf("%q is not UTF-8; choose another directory", dir)
		}
	}
	name := socketName()
	for range 5 { // A daemon may be exiting just as it is called.
		info, err = attachMethod.Call(ctx, socketsDir, name, r)
		switch {
		case isAbsent(err):
			if err := startDaemon(ctx, name); err != nil {
				return info, fmt.Errorf("start the process that serves devices: %w", err)
			}
		case !errors.Is(err, localrpc.ErrDisconnected):
			return info, err
		}
	}
	return info, fmt.Errorf("%w; see %s", err, devicesLog)
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// inheritedEnv returns the variables that a daemon needs: those that say which certificates to trust, the keys of
// the tries that it is part of, and those by which a try finds the processes to end.
func inheritedEnv() []string {
	return slices.DeleteFunc(slices.Sorted(slices.Values(os.Environ())), func(v string) bool {
		ofTry := strings.HasPrefix(v, "COPPICE_TRY=") || strings.HasPrefix(v, supervise.MarkPrefix)
		return !ofTry && !strings.HasPrefix(v, "SSL_CERT_")
	})
}

// socketName hashes what a daemon started from this process would see, and what would end it. The program's file is
// part of that, so a command never calls a daemon of another release.
func socketName() string {
	cgroup, _ := os.ReadFile("/proc/self/cgroup") // What the kernel lacks is the same for every process.
	facts := fmt.Sprint(string(cgroup), inheritedEnv())
	for _, name := range []string{"exe", "root", "ns/mnt", "ns/net", "ns/pid", "ns/user"} {
		var s unix.Stat_t
		_ = unix.Stat("/proc/self/"+name, &s)
		facts += fmt.Sprint(" ", s.Dev, s.Ino)
	}
	return fmt.Sprintf("%.12x", sha256.Sum256([]byte(facts)))
}

// lockSockets keeps any other daemon from starting or exiting, until the caller closes the file.
func lockSockets() (*os.File, error) {
	if err := os.MkdirAll(socketsDir, 0o700); err != nil {
		return nil, err
	}
	stateDir, err := os.Open(socketsDir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(stateDir.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, stateDir.Close())
	}
	return stateDir, nil
}

// startDaemon starts a daemon, unless one is listening already. It makes the socket itself, so that callers can queue
// there while the daemon starts.
func startDaemon(ctx context.Context, name string) error {
	lock, err := lockSockets()
	if err != nil {
		return err
	}
	defer lock.Close()
	if conn, err := socket.Dial(ctx, socketsDir, name); err == nil {
		return conn.Close()
	}
	listener, err := socket.ListenForChild(ctx, socketsDir, name)
	if err != nil {
		return err
	}
	defer listener.Close()
	log, err := os.OpenFile(devicesLog, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	program, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(program, DevicesArg, name)
	cmd.Env = append(inheritedEnv(), "PATH="+os.Getenv("PATH"))
	cmd.Stderr, cmd.ExtraFiles = log, []*os.File{listener}
	return Daemonize(cmd).Start()
}

// Daemonize prepares a process that will outlast this one, with none of its terminal, directory, locks or pipes.
func Daemonize(cmd *exec.Cmd) *exec.Cmd {
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) // An old kernel passes the descriptors on.
	return cmd
}

// Devices is a daemon that serves attachments.
type Devices struct {
	// Explain words an error for the user, since the error's type does not reach the caller.
	Explain func(client.Options, error) error
	Log     *slog.Logger

	attachments sync.WaitGroup

	mu    sync.Mutex
	users int         // attachments and open connections
	idle  *time.Timer // runs while there are no users, and stops the daemon
}

// Serve takes calls on the socket that it inherited as descriptor 3, and returns once it has had no attachment for a
// while. When ctx ends, it detaches its attachments by force.
func (d *Devices) Serve(ctx context.Context, name string) error {
	inherited := os.NewFile(3, name)
	l, err := net.FileListener(inherited)
	if err := errors.Join(err, inherited.Close()); err != nil {
		return err
	}
	stopListening := sync.OnceFunc(func() {
		if lock, err := lockSockets(); err == nil {
			defer lock.Close()
		}
		_ = os.Remove(filepath.Join(socketsDir, name)) // The next daemon replaces a socket that is left.
		_ = l.Close()
	})
	d.idle = time.AfterFunc(linger, stopListening)
	context.AfterFunc(ctx, stopListening)

	server := localrpc.Server{OnConnection: d.countUsers}
	attachMethod.Handle(&server, func(call context.Context, r DeviceRequest) (attach.Info, error) {
		made, err := d.attach(call, r)
		if err != nil {
			return attach.Info{}, d.Explain(r.Target, err)
		}
		d.hold(ctx, made)
		return made.Info(), nil
	})
	defer d.attachments.Wait()
	return server.Serve(ctx, l)
}

func (d *Devices) countUsers(change int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users += change
	if d.users == 0 {
		d.idle.Reset(linger)
	} else {
		d.idle.Stop()
	}
}

// attach makes an attachment, and removes it again if the caller has gone by then, since nobody would know of it.
func (d *Devices) attach(call context.Context, r DeviceRequest) (*attach.Attachment, error) {
	c, err := client.New(r.Target)
	if err != nil {
		return nil, err
	}
	r.Options.Log = d.Log.With("ref", r.Ref)
	made, err := attach.Attach(call, c, r.Ref, r.Options)
	if err != nil {
		return nil, err
	}
	if err := call.Err(); err != nil {
		d.forceDetach(made)
		return nil, err
	}
	return made, nil
}

// hold keeps the daemon running until an attachment is detached, and detaches it when ctx ends.
func (d *Devices) hold(ctx context.Context, made *attach.Attachment) {
	d.countUsers(1)
	d.attachments.Go(func() {
		defer d.countUsers(-1)
		select {
		case <-made.Done():
		case <-ctx.Done():
			d.forceDetach(made)
		}
	})
}

func (d *Devices) forceDetach(made *attach.Attachment) {
	if err := made.Detach(true); err != nil {
		d.Log.Error("cannot detach a device cleanly", "device", made.Info().Device, "error", err)
	}
}
