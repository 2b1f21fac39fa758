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
	"github.com/coppicefs/coppice/internal/ask"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/supervise"
	"github.com/coppicefs/coppice/internal/socket"
)

// A process for each attachment would take more memory than the server does, and longer to start than all the rest. So
// attachments share a keeper, but only those whose own keepers would have lived and died together anyway.

// DevicesArg, as the program's first argument, must make it call Devices.Keep with the next.
const DevicesArg = "keep-devices"

const (
	devicesHome = "/run/coppice/keepers"
	devicesLog  = "/run/coppice/attachments.log"
	// linger is how long a keeper with no attachment waits for another.
	linger = 2 * time.Second
)

// DeviceRequest is the arguments of attach.Attach.
type DeviceRequest struct {
	Target  client.Options
	Ref     string
	Options attach.Options
}

// AttachDevice has a keeper make an attachment, and starts one if need be.
func AttachDevice(ctx context.Context, r DeviceRequest) (info attach.Info, err error) {
	if err := kernel.CheckAttach(); err != nil {
		return info, err
	} else if !utf8.ValidString(r.Options.Dir + r.Target.DataDir) {
		return info, fmt.Errorf("%q or %q is not UTF-8; choose another directory", r.Options.Dir, r.Target.DataDir)
	}
	name := circumstances()
	for range 5 { // a keeper may be leaving just as it is called
		info, err = ask.Call[attach.Info](ctx, devicesHome, name, r)
		if isAbsent(err) {
			if err := startKeeper(ctx, name); err != nil {
				return info, fmt.Errorf("start the process that serves devices: %w", err)
			}
		} else if !errors.Is(err, ask.ErrNoAnswer) {
			return info, err
		}
	}
	return info, fmt.Errorf("%w; see %s", err, devicesLog)
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// inherited is the variables that say which certificates to trust, and those by which a try finds the processes to end.
func inherited() []string {
	return slices.DeleteFunc(slices.Sorted(slices.Values(os.Environ())), func(v string) bool {
		return !strings.HasPrefix(v, supervise.MarkPrefix) && !strings.HasPrefix(v, "SSL_CERT_")
	})
}

// circumstances names what a process started from here would see, and what would end it.
func circumstances() string {
	cgroup, _ := os.ReadFile("/proc/self/cgroup") // a kernel that lacks one of these cannot differ in it
	facts := fmt.Sprint(string(cgroup), inherited())
	for _, name := range []string{"exe", "root", "ns/mnt", "ns/net", "ns/pid", "ns/user"} {
		var s unix.Stat_t
		_ = unix.Stat("/proc/self/"+name, &s)
		facts += fmt.Sprint(" ", s.Dev, s.Ino)
	}
	return fmt.Sprintf("%.12x", sha256.Sum256([]byte(facts)))
}

// lockKeepers keeps any other from starting or leaving.
func lockKeepers() (*os.File, error) {
	if err := os.MkdirAll(devicesHome, 0o700); err != nil {
		return nil, err
	}
	home, err := os.Open(devicesHome)
	if err != nil {
		return nil, err
	} else if err := unix.Flock(int(home.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, home.Close())
	}
	return home, nil
}

// startKeeper makes the socket itself, so that callers can queue there while the keeper starts.
func startKeeper(ctx context.Context, name string) error {
	lock, err := lockKeepers()
	if err != nil {
		return err
	}
	defer lock.Close()
	if conn, err := socket.Dial(ctx, devicesHome, name); err == nil {
		return conn.Close()
	}
	listener, err := socket.ListenForChild(ctx, devicesHome, name)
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
	cmd.Env = append(inherited(), "PATH="+os.Getenv("PATH"))
	cmd.Stderr, cmd.ExtraFiles = log, []*os.File{listener}
	return Apart(cmd).Start()
}

// Apart prepares a process that will outlast this one, with none of its terminal, directory, locks or pipes.
func Apart(cmd *exec.Cmd) *exec.Cmd {
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) // an old kernel passes them on
	return cmd
}

// Devices is a keeper of attachments.
type Devices struct {
	// Explain words an error, since its type does not reach the caller.
	Explain func(client.Options, error) error
	Log     *slog.Logger

	mu    sync.Mutex
	users int // attachments, and calls
	idle  *time.Timer
}

// Keep serves attachments until it has none. When ctx ends it detaches them by force.
func (k *Devices) Keep(ctx context.Context, name string) error {
	given := os.NewFile(3, name)
	l, err := net.FileListener(given)
	if err := errors.Join(err, given.Close()); err != nil {
		return err
	}
	leave := sync.OnceFunc(func() {
		if lock, err := lockKeepers(); err == nil {
			defer lock.Close()
		}
		_, _ = os.Remove(filepath.Join(devicesHome, name)), l.Close() // a socket that is left is replaced
	})
	k.idle = time.AfterFunc(linger, leave)
	context.AfterFunc(ctx, leave)
	socket.Serve(context.WithoutCancel(ctx), l, k.Log, func(_ context.Context, conn net.Conn) { k.serve(ctx, conn) })
	return nil
}

func (k *Devices) count(change int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.users += change; k.users == 0 {
		k.idle.Reset(linger)
	} else {
		k.idle.Stop()
	}
}

// serve returns once whatever the call attached has been detached.
func (k *Devices) serve(ctx context.Context, conn net.Conn) {
	k.count(1)
	defer k.count(-1)
	var made *attach.Attachment
	err := ask.Answer(ctx, conn, func(ctx context.Context, r DeviceRequest) (attach.Info, error) {
		c, err := client.New(r.Target)
		if err == nil {
			r.Options.Log = k.Log.With("ref", r.Ref)
			made, err = attach.Attach(ctx, c, r.Ref, r.Options)
		}
		if err != nil {
			return attach.Info{}, k.Explain(r.Target, err)
		}
		return made.Info(), nil
	})
	if made == nil {
		return
	} else if err == nil { // otherwise nobody knows of it
		select {
		case <-made.Done():
			return
		case <-ctx.Done():
		}
	}
	if err := made.Detach(true); err != nil {
		k.Log.Error("cannot detach cleanly", "error", err)
	}
}
