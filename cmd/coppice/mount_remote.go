package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"

	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/mountd"
)

// detachedVariable is the environment variable that tells a process that it is a mount's background process.
const detachedVariable = "COPPICE_DETACHED"

type remoteFlags struct {
	foreground bool
	patience   duration
}

func (a *app) mountRemotely(ctx context.Context, spec *coppicev1.Mount, flags remoteFlags) error {
	if !flags.foreground {
		return a.mountInBackground(spec, flags)
	}
	debug.SetGCPercent(100)
	spec.Tenant = a.target.Tenant
	err := mountd.Run(untilSignal(ctx), mountd.Config{
		Client: a.client, Mount: spec, Patience: flags.patience.Duration, Log: a.logger(slog.LevelInfo),
		Ready: func(made *coppicev1.Mount, folder string) error {
			if err := a.printMounted(made); err != nil || os.Getenv(detachedVariable) == "" {
				return err
			}
			return redirectOutput(filepath.Join(folder, "log"))
		},
	})
	if errors.Is(err, errs.ErrExclusive) && spec.GetExclusive() {
		return fmt.Errorf("%w; unmount or detach that first, or pass --force", err)
	}
	return err
}

// mountInBackground runs this command again, with --foreground, in a new session, and returns once that process has
// printed its result. The token goes in the environment, which other users cannot read.
func (a *app) mountInBackground(spec *coppicev1.Mount, flags remoteFlags) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{
		"mount", "--foreground", "--json", "--server", a.target.Server, "--patience", flags.patience.String(),
	}
	for name, set := range map[string]bool{
		"insecure": a.target.Insecure, "read-only": spec.GetReadOnly(), "exclusive": spec.GetExclusive(),
		"force": spec.GetForce(), "privileged": spec.GetPrivileged(),
	} {
		if set {
			args = append(args, "--"+name)
		}
	}
	cmd := exec.Command(program, append(args, "--", spec.GetRef(), spec.GetDir())...)
	cmd.Env = append(os.Environ(), detachedVariable+"=1", "COPPICE_TOKEN="+a.target.Token,
		"COPPICE_TENANT="+a.target.Tenant, "COPPICE_CA=")
	if a.target.CA != nil { // The --ca file may have been a pipe, which is now empty.
		cmd.Stdin, cmd.Env = bytes.NewReader(a.target.CA), append(cmd.Env, "COPPICE_CA=/dev/stdin")
	}
	stderrText, result, err := startAndCollectOutput(mountd.Daemonize(cmd))
	if err != nil {
		return err
	}
	var m mount
	if json.Unmarshal(result, &m) == nil {
		return a.print(m, func(p page) { p.linef("Mounted %s.", m.summary()) })
	}
	err = cmd.Wait()
	if _, why, found := strings.Cut("\n"+string(stderrText), "\ncoppice: "); found {
		return errors.New(why)
	}
	return fmt.Errorf("the mount's background process exited (%w): %s", err, stderrText)
}

// startAndCollectOutput starts a process, and returns what it writes until it ends or closes its output.
func startAndCollectOutput(cmd *exec.Cmd) (stderr, stdout []byte, err error) {
	errPipe, err := cmd.StderrPipe()
	if err != nil {
		return nil, nil, err
	}
	outPipe, err := cmd.StdoutPipe()
	if err != nil {
		return nil, nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, nil, err
	}
	stderr, err = io.ReadAll(errPipe)
	if err == nil { // Meanwhile the one result fits in stdout's pipe.
		stdout, err = io.ReadAll(outPipe)
	}
	return stderr, stdout, err
}

// redirectOutput sends all further output to a log file, which closes the pipes that the parent is reading.
func redirectOutput(path string) error {
	log, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	if err := unix.Dup2(int(log.Fd()), unix.Stdout); err != nil {
		return err
	}
	return unix.Dup2(int(log.Fd()), unix.Stderr)
}
