// Package doctor tests what a server needs of its machine and its bucket, and says how to fix what is missing. It
// leaves nothing behind.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"

	gofuse "github.com/hanwen/go-fuse/v2/fuse"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/kernel"
)

// State is how a check went.
type State string

// A Warning means that some feature or some safety is lost. Failed means that the server cannot do its main job.
const (
	OK      State = "ok"
	Warning State = "warning"
	Failed  State = "failed"
)

// Finding is the result of one check, and is the command's JSON.
type Finding struct {
	Name   string `json:"name"`
	State  State  `json:"state"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Examine runs every check.
func Examine(ctx context.Context, s Server) []Finding {
	findings := []Finding{checkFUSE().named("fuse"), checkNBD().named("nbd"), checkKVM().named("kvm")}
	outlook, storeErr := engine.Preflight(ctx, s.DataDir, engine.Options{})
	if outlook.Readable { // The bucket's check judges any other error.
		storeErr = nil
	}
	if s.DataDir != "" {
		findings = append(findings, checkData(s.DataDir, storeErr).named("data"))
	}
	if storeErr != nil {
		s.DataDir = "" // The bucket can still be tested by itself.
	}
	return append(findings, s.checkBucket(ctx, outlook).named("bucket"), s.check().named("server"))
}

func (f Finding) named(name string) Finding {
	f.Name = name
	return f
}

// withWarning returns the warning more, with f's own warning in front of it if f has one.
func (f Finding) withWarning(more Finding) Finding {
	if f.State != OK {
		more.Detail, more.Fix = f.Detail+". Also, "+more.Detail, f.Fix+". Also, "+more.Fix
	}
	return more
}

func passed(format string, args ...any) Finding {
	return Finding{State: OK, Detail: fmt.Sprintf(format, args...)}
}

// findingFromError returns the finding for an error whose text has the form "cause; remedy".
func findingFromError(state State, consequence string, err error) Finding {
	cause, fix, _ := strings.Cut(err.Error(), "; ")
	return Finding{State: state, Detail: consequence + ": " + cause, Fix: fix}
}

func checkFUSE() Finding {
	if err := kernel.CheckFUSE(); err != nil {
		return findingFromError(Failed, "nothing can be mounted", err)
	}
	if err := tryMount(); err != nil {
		return Finding{State: Failed, Detail: "a trial mount failed: " + err.Error(),
			Fix: "in a container, add --cap-add SYS_ADMIN and --security-opt apparmor=unconfined; elsewhere, " +
				kernel.FUSEHelper + " must be setuid root"}
	}
	return passed("a trial mount worked")
}

func tryMount() error {
	dir, err := os.MkdirTemp("", "coppice-doctor")
	if err != nil {
		return err
	}
	server, err := gofuse.NewServer(gofuse.NewDefaultRawFileSystem(), dir,
		&gofuse.MountOptions{DirectMountStrict: os.Geteuid() == 0})
	if err == nil {
		go server.Serve()
		err = server.WaitMount()
		err = errors.Join(err, server.Unmount())
	}
	return errors.Join(err, os.Remove(dir))
}

func checkNBD() Finding {
	const cost = "attach, mount --fs and sandboxes will not work"
	if err := kernel.CheckAttach(); err != nil {
		return findingFromError(Warning, cost, err)
	}
	if err := kernel.CheckLoop(); err != nil && !kernel.HasNBD() {
		return findingFromError(Warning, cost, err)
	}
	f := passed("the kernel's NBD driver will serve attached disks")
	if !kernel.HasNBD() {
		f = Finding{State: Warning,
			Detail: "the kernel offers no NBD here, so attached disks will be loop devices over FUSE",
			Fix:    "run 'modprobe nbd', on Linux 5.14 or later and in the host's network namespace"}
	}
	if err := kernel.CheckFlusher(); err != nil {
		return f.withWarning(
			findingFromError(Warning, "attached disks can stall, and then fail, if many are written at once", err))
	}
	return f
}

func checkKVM() Finding {
	var runtimes []string
	for _, program := range []string{"firecracker", "qemu-system-x86_64"} {
		if _, err := exec.LookPath(program); err == nil {
			runtimes = append(runtimes, program)
		}
	}
	if runtime.GOARCH != "amd64" {
		return Finding{
			State: Warning, Detail: "sandboxes will not work on " + runtime.GOARCH, Fix: "run them on x86-64",
		}
	}
	if err := kernel.CheckKVM(); err != nil {
		return findingFromError(Warning, "sandboxes can only be emulated by QEMU, which is slow", err)
	}
	if runtimes == nil {
		return Finding{State: Warning, Detail: "KVM works, but no program for sandboxes is on PATH",
			Fix: "install Firecracker or qemu-system-x86, or name one with serve --firecracker or --qemu"}
	}
	return passed("sandboxes will use KVM, with %s", strings.Join(runtimes, " or "))
}
