package mountd

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/localrpc"
)

// This file calls the host's daemon, and starts it if need be. The calling program must handle DaemonArg.

// ErrNoDaemon means that the host's daemon is not running.
var ErrNoDaemon = errors.New("no daemon is running, so this user has no mount or device that one serves")

// MakeMount has the daemon make a mount.
func MakeMount(ctx context.Context, r MountRequest) (Record, error) {
	if err := kernel.CheckFUSE(); err != nil {
		return Record{}, err
	}
	if err := checkUTF8(r.Spec.Dir, r.Target.DataDir); err != nil {
		return Record{}, err
	}
	return callOrStart(ctx, mountMethod, r)
}

// AttachDevice has the daemon make an attachment.
func AttachDevice(ctx context.Context, r DeviceRequest) (attach.Info, error) {
	if err := kernel.CheckAttach(); err != nil {
		return attach.Info{}, err
	}
	if err := checkUTF8(r.Options.Dir, r.Target.DataDir); err != nil {
		return attach.Info{}, err
	}
	return callOrStart(ctx, attachMethod, r)
}

// Describe returns the daemon's status.
func Describe(ctx context.Context) (Status, error) { return callDaemon(ctx, statusMethod, struct{}{}) }

// Upgrade has the daemon hand all that it serves to a new process of this program. If it fails, the daemon goes on.
func Upgrade(ctx context.Context) error { return upgrade(ctx, false) }

// UpgradeIfOlder is like Upgrade, but does nothing unless a daemon is running whose program is older than this one.
func UpgradeIfOlder(ctx context.Context) error {
	if err := upgrade(ctx, true); !errors.Is(err, ErrNoDaemon) {
		return err
	}
	return nil
}

func upgrade(ctx context.Context, onlyIfNewer bool) error {
	path, err := os.Executable()
	if err == nil {
		_, err = callDaemon(ctx, upgradeMethod, upgradeRequest{Program: path, OnlyIfNewer: onlyIfNewer})
	}
	return err
}

func callDaemon[Request, Response any](
	ctx context.Context, method localrpc.Method[Request, Response], r Request,
) (response Response, err error) {
	a, err := findAddress()
	if err != nil {
		return response, err
	}
	for range maxAttempts {
		response, err = method.Call(ctx, a.dir(), a.name(), r)
		if isAbsent(err) {
			return response, ErrNoDaemon
		}
		if !errors.Is(err, localrpc.ErrDisconnected) {
			return response, err
		}
	}
	return response, fmt.Errorf("%w; see %s", err, a.log())
}

func callOrStart[Request, Response any](
	ctx context.Context, method localrpc.Method[Request, Response], r Request,
) (response Response, err error) {
	_ = UpgradeIfOlder(ctx) // The daemon logs a failure, and can take the call all the same.
	for attempt := range maxAttempts {
		response, err = callDaemon(ctx, method, r)
		if !errors.Is(err, ErrNoDaemon) {
			return response, err
		}
		if err := startDaemon(ctx, attempt == 0); err != nil {
			return response, fmt.Errorf("start the host's daemon: %w", err)
		}
	}
	a, _ := findAddress() // The calls have found it.
	return response, fmt.Errorf("the host's daemon does not start; see %s", a.log())
}

// startDaemon starts a daemon, unless one is listening already.
func startDaemon(ctx context.Context, inOwnScope bool) error {
	a, err := findAddress()
	if err != nil {
		return err
	}
	listener, err := a.claim(ctx)
	if listener == nil {
		return err
	}
	defer listener.Close()
	log, err := os.OpenFile(a.log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	path, err := os.Executable()
	if err != nil {
		return err
	}
	args, env := []string{path, DaemonArg, string(a)}, append(inheritedEnv(), "PATH="+os.Getenv("PATH"))
	if inOwnScope {
		args = slices.Concat(scopeCommand(), args)
		env = append(env, fmt.Sprintf("XDG_RUNTIME_DIR=/run/user/%d", os.Geteuid()))
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env, cmd.Stderr, cmd.ExtraFiles = env, log, []*os.File{listener}
	// The daemon outlasts this process, and gets none of its terminal, directory, locks or pipes.
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) // An old kernel passes the descriptors on.
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // A server may outlast the daemon, and must not keep it as a zombie.
	return nil
}

// scopeCommand returns the command that runs another in a scope of its own, if systemd runs this machine. The end of
// the unit that happened to start the daemon would otherwise kill it, with everybody's mounts.
func scopeCommand() []string {
	program, err := exec.LookPath("systemd-run")
	if _, noSystemd := os.Stat("/run/systemd/system"); err != nil || noSystemd != nil {
		return nil
	}
	manager := "--user"
	if os.Geteuid() == 0 {
		manager = "--system"
	}
	return []string{program, manager, "--scope", "--quiet", "--collect", "--description=Coppice host daemon", "--"}
}
