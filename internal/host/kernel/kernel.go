// Package kernel says what this machine's kernel offers this process. Each error says how to get what is missing.
package kernel

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"sync"

	"github.com/mdlayher/genetlink"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/errs"
)

// FUSEDevice is the device through which a process serves a mount.
const FUSEDevice = "/dev/fuse"

// FUSEHelper is the program that mounts and unmounts for users other than root.
const FUSEHelper = "fusermount3"

// KVM is the device that runs guests on the real CPU.
const KVM = "/dev/kvm"

func refusal(format string, args ...any) error {
	return errs.New(errs.ErrNotPermitted, format, args...)
}

// CheckFUSE returns an error unless this process has what a mount needs.
func CheckFUSE() error {
	f, err := os.OpenFile(FUSEDevice, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return refusal("%s is missing; load the fuse module, or give the container the device with --device %[1]s",
			FUSEDevice)
	}
	if err != nil {
		return refusal("this user cannot use FUSE (%w); the usual mode of that device is 666", err)
	}
	_ = f.Close() // Nothing was written.
	if _, err := exec.LookPath(FUSEHelper); err != nil && os.Geteuid() != 0 {
		return refusal("mounting without root needs %s; install the fuse3 package", FUSEHelper)
	}
	return nil
}

// CheckAttach returns an error unless this process may attach and detach.
func CheckAttach() error {
	var granted [2]unix.CapUserData
	if os.Geteuid() != 0 {
		return refusal("only root can attach or detach a device; use sudo, with the server's --data")
	}
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &granted[0]); err != nil {
		return fmt.Errorf("read this process's capabilities: %w", err)
	}
	if granted[0].Effective&(1<<unix.CAP_SYS_ADMIN) == 0 {
		return refusal("attaching or detaching a device needs CAP_SYS_ADMIN, which this process lacks; " +
			"run it on the host, or in a privileged container")
	}
	return nil
}

// DialNBD connects to the kernel's netlink family for NBD. The kernel loads its module if need be.
func DialNBD() (*genetlink.Conn, genetlink.Family, error) {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return nil, genetlink.Family{}, err
	}
	family, err := conn.GetFamily("nbd")
	if err != nil {
		return nil, family, errors.Join(err, conn.Close())
	}
	return conn, family, nil
}

// HasNBD reports whether this process can use the kernel's NBD client. It cannot in any network namespace but the
// first, nor with a kernel whose devices cannot record which server they belong to.
var HasNBD = sync.OnceValue(func() bool {
	var kernel unix.Utsname
	var major, minor int
	_ = unix.Uname(&kernel) // It cannot fail.
	_, _ = fmt.Sscanf(unix.ByteSliceToString(kernel.Release[:]), "%d.%d", &major, &minor)
	conn, _, err := DialNBD()
	return err == nil && conn.Close() == nil && (major > 5 || major == 5 && minor >= 14)
})

// CheckLoop returns an error unless there are loop devices, which stand in for NBD.
func CheckLoop() error {
	if _, err := os.Stat("/dev/loop-control"); err != nil {
		return errors.New("this machine offers neither NBD nor /dev/loop-control; " +
			"load the nbd module, or give the container the host's /dev")
	}
	return nil
}

// CheckKVM returns an error unless KVM can run an ordinary guest. Some hosts have the device although their CPU has no
// virtualization, and KVM cannot run one there.
func CheckKVM() error {
	cpus, _ := os.ReadFile("/proc/cpuinfo") // If the file cannot be read, the check fails.
	if !regexp.MustCompile(`(?m)^flags.*\b(vmx|svm)\b`).Match(cpus) {
		return refusal("the CPU offers neither VMX nor SVM; " +
			"turn virtualization on in the firmware, or choose a machine with nested virtualization")
	}
	err := unix.Access(KVM, unix.R_OK|unix.W_OK)
	if errors.Is(err, fs.ErrNotExist) {
		return refusal("%s is missing; load the kvm_intel or kvm_amd module, or give the container the device", KVM)
	}
	if err != nil {
		return refusal("this user cannot use %s (%w); run the server as root", KVM, err)
	}
	return nil
}
