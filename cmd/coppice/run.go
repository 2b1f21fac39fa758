package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/host/mountd"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/private"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/host/supervise"
)

type runFlags struct {
	at       string
	readOnly bool
	cache    hostCacheFlags
}

func (a *app) run() *cobra.Command {
	var flags runFlags
	cmd := &cobra.Command{
		Use:   "run REF -- CMD...",
		Short: "Run a command that sees a branch at its parent's path",
		Long: `Runs a command in a directory where it alone sees REF. By default that is the path at which the disk's
origin is, or last was, mounted. So virtual environments, git worktrees, build caches and absolute links
work unchanged, and reach the branch and not its parent. Any number of branches can run at one path.
The command starts in the current directory if that is under the path, and otherwise at the path.

The command has the terminal, and its exit status is passed on. The status is 125 if the view cannot be
made, or if its writes are not durable. When the command ends, or this process is killed, so are any
processes that it has left running. This needs root, or user namespaces.`,
		Example: "  coppice run attempt-3 -- .venv/bin/pytest\n" +
			"  coppice run attempt-3 -- coppice try attempt-3 --verify 'npm test' -- npm update\n" +
			"  coppice run work@c7 --at /srv/app -- bash",
		Args:              refThenCommand(refArg),
		ValidArgsFunction: a.completeThenCommand(refArg),
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("at") && flags.at == "" {
				return usagef("--at is empty")
			}
			status, err := a.runInView(cmd.Context(), args[0], args[1:], flags)
			if err != nil {
				return exitError{err, private.ExitFailed}
			}
			if a.json {
				err = a.print(map[string]int{"exit_status": status}, nil)
			}
			if status != 0 {
				return exitError{errAlreadyReported, status}
			}
			return err
		},
	}
	cmd.Flags().StringVar(&flags.at, "at", "", "the `directory` at which the command sees REF")
	cmd.Flags().BoolVar(&flags.readOnly, "read-only", false, "refuse the command's writes to REF")
	flags.cache.addTo(cmd)
	return cmd
}

// runInView returns the command's exit status, once all that it has written is durable.
func (a *app) runInView(ctx context.Context, ref string, command []string, flags runFlags) (int, error) {
	processes, err := supervise.Start()
	if err != nil {
		return 0, err
	}
	defer processes.Close()
	cmd, show, cancel, err := private.Command(command)
	if err != nil {
		return 0, err
	}
	defer cancel()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if a.json {
		cmd.Stdout = os.Stderr
	}
	if err := processes.Begin(cmd); err != nil { // The helper starts up while the disk is being mounted.
		return 0, fmt.Errorf("give the command a view of its own: %w; %s", err, private.Requirement)
	}
	home, err := a.home(ctx, ref)
	if err != nil {
		return 0, err
	}
	at, err := viewDir(ref, flags.at, home.GetDir())
	if err != nil {
		return 0, err
	}
	release, err := private.ClaimDir(at)
	if err != nil {
		return 0, fmt.Errorf("%w; choose another with --at", err)
	}
	defer release()
	mount, err := a.mountView(ctx, ref, at, home.GetMachine(), flags)
	if err != nil {
		return 0, err
	}
	processes.SpareOthers(cmd) // Mounting may have started the host's daemon.
	var status syscall.WaitStatus
	view := private.View{Source: mount.Dir, Dir: mount.View.At, WorkingDir: workingDirIn(mount.View.At)}
	if err = show(view); err == nil {
		status = processes.Await(cmd)
	}
	err = errors.Join(err, processes.KillSurvivors(), mount.Unmount(ctx, true))
	if status.Signaled() {
		return exitSignalled + int(status.Signal()), err
	}
	return status.ExitStatus(), err
}

// workingDirIn returns the current directory if that is under a view's, and otherwise the view's own.
func workingDirIn(view string) string {
	if current, _ := syscall.Getwd(); strings.HasPrefix(current, view+"/") {
		return current
	}
	return view
}

func (a *app) mountView(ctx context.Context, ref, at, machine string, flags runFlags) (_ mountd.Record, err error) {
	spec := mountd.Spec{
		Ref: ref, Tenant: a.target.Tenant, ReadOnly: flags.readOnly, Patience: remote.DefaultPatience,
		CacheSize: int64(flags.cache.size),
	}
	if spec.View, spec.Dir, err = mountd.NewView(at, machine); err != nil {
		return mountd.Record{}, err
	}
	if a.target.Server != "" {
		if spec.CacheDir, err = a.hostCacheDir(flags.cache, at); err != nil {
			return mountd.Record{}, err
		}
	}
	return mountd.MakeMount(ctx, mountd.MountRequest{Target: a.target, Spec: spec})
}

func (a *app) home(ctx context.Context, ref string) (*coppicev1.GetHomeResponse, error) {
	host, _ := os.Hostname() // Without a name, a mount on any host will do.
	return a.client.GetHome(ctx, &coppicev1.GetHomeRequest{Ref: ref, Host: host})
}

// isHome reports whether a disk is, or could be, mounted at a directory. Any writer of a disk can claim any home.
func isHome(dir string) bool {
	_, isMounted, _ := mountpoint.Identify(dir)
	return isMounted || mountpoint.Check(dir) == nil
}

// viewDir returns the directory at which a command is to see a ref: the one that the user chose, or else its home.
func viewDir(ref, chosen, home string) (_ string, err error) {
	if chosen == "" && home != "" && !isHome(home) {
		return "", fmt.Errorf("%s would hide what this machine has at %s; choose a directory with --at",
			ref, quotePath(home))
	}
	dir := cmp.Or(chosen, home)
	if dir == "" {
		return "", fmt.Errorf("neither %s nor its origin is known to have been mounted, so say with --at where "+
			"the command is to see it", ref)
	}
	if dir, err = absolute(dir); err != nil {
		return "", err
	}
	if dir, err = mountpoint.Canonical(dir); err != nil {
		return "", err
	}
	if dir == "/" {
		return "", errors.New("a disk cannot take the place of /; choose another directory with --at")
	}
	return dir, nil
}

// tellOfRun warns whoever mounts a branch at a path other than its origin's.
func (a *app) tellOfRun(ctx context.Context, made *coppicev1.Mount) {
	home, _ := a.home(ctx, made.GetRef()) // The mount is good without the advice.
	if home.GetInherited() && home.GetDir() != made.GetDir() {
		fmt.Fprintf(os.Stderr,
			"coppice: %s was branched from a disk at %s, and absolute paths in it, "+
				"such as a venv's, still lead there; to work at that path, use 'coppice run %[1]s -- CMD'\n",
			made.GetRef(), quotePath(home.GetDir()))
	}
}
