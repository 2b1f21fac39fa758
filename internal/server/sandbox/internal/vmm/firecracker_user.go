package vmm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/kernel"
)

// This file decides who Firecracker runs as, and gives that user what the VM needs.

// NoJailer, as a Firecracker's Jailer, keeps one that is installed from being used.
const NoJailer = "none"

// jailID names the VM to the jailer. Each VM has a folder of its own, so one name serves for all.
const jailID = "vm"

// hostDevices are the devices that Firecracker opens by their paths. The jailer makes its own nodes for them.
var hostDevices = []string{kernel.KVM, tunDevice}

// locate returns the real path of Firecracker, and that of the jailer, which is empty if none is to be used.
func (f Firecracker) locate() (program, jailer string, err error) {
	found, err := exec.LookPath(f.Program)
	if err != nil {
		return "", "", err
	}
	program, err = filepath.EvalSymlinks(found) // The jailer names the jail after the real file.
	if err != nil || f.Jailer == NoJailer {
		return program, "", err
	}
	if f.Jailer != "" {
		return program, f.Jailer, nil
	}
	// A jailer goes with one release of Firecracker, so the nearest is best. A release's archive gives both one suffix.
	for _, candidate := range []string{jailerBeside(program), jailerBeside(found), "jailer"} {
		if jailer, err := exec.LookPath(candidate); err == nil {
			return program, jailer, nil
		}
	}
	return program, "", nil
}

// jailerBeside returns DIR/jailer-v1.16.1-x86_64 for DIR/firecracker-v1.16.1-x86_64 if that exists, or else DIR/jailer.
func jailerBeside(program string) string {
	dir, name := filepath.Split(program)
	if suffix, ok := strings.CutPrefix(name, "firecracker"); ok {
		if _, err := os.Stat(dir + "jailer" + suffix); err == nil {
			return dir + "jailer" + suffix
		}
	}
	return dir + "jailer"
}

// start runs the VMM in a new folder that has the disk in it.
func (vm *firecrackerVM) start(f Firecracker, spec Spec) error {
	program, jailer, err := f.locate()
	if err != nil {
		return err
	}
	dir := filepath.Join(spec.Folder, filepath.Base(program), jailID, "root")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if spec.MemoryFile != nil {
		if err := mountMemory(spec.MemoryFile, dir); err != nil {
			return err
		}
	}
	var inherited descriptors
	defer inherited.close()
	var user *syscall.Credential
	cmd := exec.Command(program, "--api-sock", apiSocket, "--level", "Warning")
	cmd.Dir = dir
	switch {
	case jailer != "":
		err = vm.grant(spec, dir)
		id := fmt.Sprint(vm.user)
		cmd = exec.Command(jailer, append([]string{
			"--id", jailID, "--exec-file", program, "--uid", id, "--gid", id, "--chroot-base-dir", spec.Folder, "--",
		}, cmd.Args[1:]...)...)
		cmd.Dir, vm.jailed = dir, true
	case f.AsRoot:
		err = os.Symlink(spec.Disk, filepath.Join(dir, diskNode))
	default:
		user, err = vm.dropRoot(cmd, spec, &inherited)
	}
	if err != nil {
		return err
	}
	vm.folder, err = os.OpenRoot(dir)
	if err != nil {
		return err
	}
	vm.process, err = start(command{Cmd: cmd, user: user}, spec, func() { _ = vm.folder.Close() })
	return err
}

// dropRoot prepares a command to run as the VM's own user with no jailer. That user may not be able to reach the
// program or the folder by their paths, so the command reaches them through descriptors.
func (vm *firecrackerVM) dropRoot(cmd *exec.Cmd, spec Spec, inherited *descriptors) (*syscall.Credential, error) {
	program, dir := cmd.Path, cmd.Dir
	if err := vm.grant(spec, dir); err != nil {
		return nil, err
	}
	user, err := credential(vm.user, hostDevices...)
	if err != nil {
		return nil, fmt.Errorf("%w; or install Firecracker's jailer", err)
	}
	programFD := inherited.add(os.Open(program))
	inherited.add(os.Open(dir))
	if inherited.err != nil {
		return nil, inherited.err
	}
	// Running it through a link gives the process its usual name.
	cmd.Path, cmd.ExtraFiles = "./firecracker", inherited.files[:1]
	// The child changes its directory before it renumbers its descriptors.
	cmd.Dir = ownPath(int(inherited.files[1].Fd()))
	return user, os.Symlink(ownPath(programFD), filepath.Join(dir, cmd.Path))
}

// grant gives the VM's own user its folder, its disk and its tap device.
func (vm *firecrackerVM) grant(spec Spec, dir string) error {
	var mount unix.Statfs_t
	if err := unix.Statfs(dir, &mount); err != nil {
		return &os.PathError{Op: "statfs", Path: dir, Err: err}
	}
	if mount.Flags&unix.ST_NODEV != 0 {
		return errors.New("the data directory is mounted with nodev, so Firecracker cannot be given its disk; " +
			"put DATA/sandboxes on a file system that allows devices, or pass serve --jailer none --vmm-as-root")
	}
	user, device, err := userFor(spec.Disk)
	if err != nil {
		return err
	}
	vm.user = user
	node := filepath.Join(dir, diskNode)
	if err := unix.Mknod(node, unix.S_IFBLK|0o600, int(device)); err != nil {
		return &os.PathError{Op: "mknod", Path: node, Err: err}
	}
	if err := os.Chown(node, user, user); err != nil {
		return err
	}
	if err := os.Chown(dir, user, user); err != nil {
		return err
	}
	return spec.Network.inside(func() error { return setOnTap(unix.TUNSETOWNER, user) })
}
