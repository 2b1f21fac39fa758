package vmm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/kernel"
)

// QEMU is given descriptors and no paths, so it runs as a user who owns nothing. The guest's memory is a file that QEMU
// either maps privately, or shares with this process.
//
// QEMU can leave memory out of a migration only if that is shared. So a VM is saved with xen-save-devices-state, which
// needs no Xen, and leaves out all memory. That includes the firmware and the boot files, which a guest that has booted
// no longer uses. A VM with Devices is migrated instead, since they may have memory of their own.
//
// The state is stored after a line with the machine type, the accelerator and, unless it is a migration, "devices".
type QEMU struct {
	Program string
	// DevicesAsRoot has it run as root for a VM with Devices, so that it can open the host's own.
	DevicesAsRoot bool
}

type qemuVM struct {
	process *Process
	monitor *monitor
	model   model
	spec    Spec

	// Either shared or mapping is the guest's memory.
	shared  *os.File
	mapping *mapping
	// saved is the file to which QEMU writes the state of its devices, and savedPath is QEMU's name for that.
	saved     *os.File
	savedPath string
}

// devicesOnly ends the first line of a state that is not a migration.
const devicesOnly = " devices"

// model holds the settings that must stay the same for a VM to be resumed.
type model struct{ machine, accelerator string }

// hasKVM reports whether /dev/kvm is backed by hardware. Other kinds do not boot ordinary kernels.
var hasKVM = sync.OnceValue(func() bool { return kernel.CheckKVM() == nil })

// Version implements Runtime.
func (q QEMU) Version(ctx context.Context) string { return versionOf(ctx, "QEMU", q.Program) }

// Launch implements Runtime.
func (q QEMU) Launch(ctx context.Context, spec Spec) (_ VM, err error) {
	vm := &qemuVM{model: model{"q35", "tcg"}, spec: spec}
	line, state, _ := bytes.Cut(spec.State, []byte("\n"))
	heading, hasOnlyDevices := strings.CutSuffix(string(line), devicesOnly)
	if spec.State != nil {
		vm.model.machine, vm.model.accelerator, _ = strings.Cut(heading, " ")
	} else if hasKVM() {
		vm.model.accelerator = "kvm"
	}
	if err := vm.start(q, hasOnlyDevices); err != nil {
		return nil, err
	}
	if err := vm.prepare(ctx, q, state); err != nil {
		vm.process.Kill()
		return nil, err
	}
	return vm, nil
}

// prepare readies a QEMU that has just started for its guest to run.
func (vm *qemuVM) prepare(ctx context.Context, q QEMU, state []byte) (err error) {
	if vm.spec.Memory != nil { // QEMU does not touch the memory before it has the state.
		if err := vm.spec.Memory(vm.shared); err != nil {
			return vm.process.Explain(err)
		}
	}
	err = vm.process.Explain(vm.handshake(ctx))
	if err != nil && len(vm.spec.Devices) > 0 && !q.DevicesAsRoot {
		return fmt.Errorf("%w\nQEMU is not root, which a device of the host may need; "+
			"serve --vmm-as-root allows that", err)
	}
	if err == nil && vm.spec.MemoryFile != nil {
		vm.mapping, err = findMapping(vm.process, vm.spec)
	}
	if err != nil || vm.spec.State == nil {
		return err
	}
	return vm.process.Explain(vm.restore(ctx, state))
}

func anonymousFile(name string, fill Fill) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), name)
	if err := fill(f); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// descriptors are the files that a child process inherits, and the first error in opening them.
type descriptors struct {
	files []*os.File
	err   error
}

// add returns the number that the program will have for a file.
func (d *descriptors) add(f *os.File, err error) int {
	d.files, d.err = append(d.files, f), cmp.Or(d.err, err)
	return 2 + len(d.files)
}

func (d *descriptors) close() {
	for _, f := range d.files {
		_ = f.Close() // The program has its own.
	}
}

func ownPath(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }

// duplicate returns a second descriptor for a file, which can be closed by itself.
func duplicate(f *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

// openFiles creates the files that this process keeps, and returns the one that holds the guest's memory.
func (vm *qemuVM) openFiles() (memory *os.File, err error) {
	if vm.saved, err = anonymousFile("state", func(*os.File) error { return nil }); err != nil {
		return nil, err
	}
	if vm.spec.MemoryFile != nil {
		return vm.spec.MemoryFile.Handle(), nil
	}
	vm.shared, err = anonymousFile("memory", func(f *os.File) error { return f.Truncate(vm.spec.MemoryBytes) })
	return vm.shared, err
}

func (vm *qemuVM) closeFiles() {
	if vm.monitor != nil {
		_ = vm.monitor.conn.Close()
	}
	_ = vm.shared.Close()
	_ = vm.saved.Close()
}

func (vm *qemuVM) start(q QEMU, hasOnlyDevices bool) error {
	spec := vm.spec
	memoryFile, err := vm.openFiles()
	if err != nil {
		vm.closeFiles()
		return err
	}
	var inherited descriptors
	defer inherited.close()
	var qmp, tap *os.File
	memory := inherited.add(duplicate(memoryFile))
	vm.savedPath = ownPath(inherited.add(duplicate(vm.saved)))
	vm.monitor, qmp, err = newMonitor()
	monitor := inherited.add(qmp, err)
	err = spec.Network.inside(func() (err error) {
		tap, err = openTap()
		return err
	})
	link := inherited.add(tap, err)
	share, memoryPath := "on", ownPath(memory)
	if spec.MemoryFile != nil {
		share, memoryPath = "off", ownPath(unix.Stdin)
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-S",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		"-machine", vm.model.machine + ",memory-backend=ram,sata=off,smbus=off,smm=off,vmport=off",
		"-accel", vm.model.accelerator, "-cpu", "max",
		"-smp", fmt.Sprint(spec.CPUs), "-m", fmt.Sprint(spec.MemoryBytes >> 20),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,share=%s,size=%d,mem-path=%s", share, spec.MemoryBytes,
			memoryPath),
		"-chardev", fmt.Sprint("socket,id=qmp,fd=", monitor), "-mon", "chardev=qmp,mode=control",
		"-netdev", fmt.Sprint("tap,id=net,fd=", link), "-device", "virtio-net-pci,netdev=net,romfile=,mac=" + guestMAC,
		"-add-fd", fmt.Sprint("set=1,fd=", inherited.add(os.OpenFile(spec.Disk, os.O_RDWR|unix.O_DIRECT, 0))),
		"-blockdev",
		"driver=host_device,node-name=root,filename=/dev/fdset/1,cache.direct=on,discard=unmap,locking=off",
		"-device", "virtio-blk-pci,drive=root,werror=report",
	}
	if hasOnlyDevices {
		args = append(args, "-global", "migration.send-configuration=off", "-machine", "suppress-vmdesc=on")
	} else {
		image := inherited.add(anonymousFile("kernel", spec.Kernel))
		args = append(args, "-kernel", ownPath(image), "-append", spec.commandLine())
		if spec.Initrd != nil {
			args = append(args, "-initrd", ownPath(inherited.add(anonymousFile("initrd", spec.Initrd))))
		}
	}
	if spec.State != nil {
		args = append(args, "-incoming", "defer")
	}
	for _, device := range spec.Devices {
		args = append(args, "-device", device)
	}
	user, err := q.user(spec, vm.model)
	if err := cmp.Or(err, inherited.err); err != nil {
		vm.closeFiles()
		return err
	}
	cmd := command{Cmd: exec.Command(q.Program, args...), user: user}
	if spec.MemoryFile != nil {
		cmd.Cmd, cmd.prepareThread = withMemoryAsInput(cmd.Cmd, memory), redirectMemoryOpen
	} else {
		cmd.Args = append(cmd.Args, "-serial", "stdio")
	}
	cmd.Dir, cmd.ExtraFiles = "/", inherited.files
	vm.process, err = start(cmd, spec, vm.closeFiles)
	return err
}

// user returns the credential that QEMU runs with, which is nil for root.
func (q QEMU) user(spec Spec, m model) (*syscall.Credential, error) {
	if q.DevicesAsRoot && len(spec.Devices) > 0 {
		return nil, nil
	}
	id, _, err := userFor(spec.Disk)
	if err != nil {
		return nil, err
	}
	if m.accelerator == "kvm" {
		return credential(id, kernel.KVM)
	}
	return credential(id)
}

func (vm *qemuVM) handshake(ctx context.Context) error {
	const unlimited = 1 << 40
	if err := vm.monitor.call(ctx, "qmp_capabilities", nil, nil); err != nil {
		return err
	}
	capabilities := object{"capabilities": []object{{"capability": "x-ignore-shared", "state": true}}}
	if err := vm.monitor.call(ctx, "migrate-set-capabilities", capabilities, nil); err != nil {
		return err
	}
	if err := vm.monitor.call(ctx, "migrate-set-parameters", object{"max-bandwidth": unlimited}, nil); err != nil {
		return err
	}
	var kind string // An example is "pc-q35-7.2-machine". A bare "q35" would change its meaning with QEMU's version.
	if err := vm.monitor.call(ctx, "qom-get", object{"path": "/machine", "property": "type"}, &kind); err != nil {
		return err
	}
	vm.model.machine = strings.TrimSuffix(kind, "-machine")
	return nil
}

func (vm *qemuVM) restore(ctx context.Context, state []byte) error {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ours.Close()
	defer interruptOnCancel(ctx, ours)()
	if err := vm.monitor.migrate(ctx, "migrate-incoming", theirs); err != nil {
		return err
	}
	_, _ = ours.Write(state) // QEMU does not read the last bytes, and reports below if it got too few.
	_ = ours.Close()
	return vm.process.await(ctx, func() (bool, error) { return vm.monitor.migrated(ctx) })
}

func (vm *qemuVM) Process() *Process { return vm.process }

func (vm *qemuVM) Run(ctx context.Context) error {
	// QEMU leaves the state "finish-migrate" a moment after it reports that a migration is complete.
	return vm.process.Explain(vm.process.await(ctx, func() (bool, error) {
		var now struct{ Status string }
		if err := vm.monitor.call(ctx, "query-status", nil, &now); err != nil || now.Status == "finish-migrate" {
			return false, err
		}
		return true, vm.monitor.call(ctx, "cont", nil, nil)
	}))
}

func (vm *qemuVM) Capture(ctx context.Context, keep func(Capture) error) error {
	var migration struct {
		Blockers []string `json:"blocked-reasons"`
	}
	if err := vm.monitor.call(ctx, "query-migrate", nil, &migration); err != nil {
		return err
	}
	if len(migration.Blockers) > 0 {
		return fmt.Errorf("%w (QEMU says: %s)", ErrUnsavableDevice, strings.Join(migration.Blockers, "; "))
	}
	var version struct {
		QEMU struct{ Major, Minor, Micro int }
	}
	if err := vm.monitor.call(ctx, "query-version", nil, &version); err != nil {
		return err
	}
	if err := vm.monitor.call(ctx, "stop", nil, nil); err != nil {
		return err
	}
	state, err := vm.saveState(ctx)
	if err != nil {
		return err
	}
	var memory Memory
	if vm.mapping != nil {
		memory, err = vm.mapping.capture()
	} else {
		memory, err = memoryInFile(vm.shared, vm.spec.MemoryBytes)
	}
	if err != nil {
		return err
	}
	v := version.QEMU
	return keep(Capture{Version: fmt.Sprintf("QEMU %d.%d.%d", v.Major, v.Minor, v.Micro), State: state, Memory: memory})
}

func (vm *qemuVM) saveState(ctx context.Context) ([]byte, error) {
	heading := vm.model.machine + " " + vm.model.accelerator
	if len(vm.spec.Devices) == 0 {
		err := vm.monitor.call(ctx, "xen-save-devices-state", object{"filename": vm.savedPath, "live": false}, nil)
		if err != nil {
			return nil, err
		}
		return readState(heading+devicesOnly+"\n", io.NewSectionReader(vm.saved, 0, MaxState))
	}
	ours, theirs, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	defer interruptOnCancel(ctx, ours)()
	if err := vm.monitor.migrate(ctx, "migrate", theirs); err != nil {
		return nil, err
	}
	state, err := readState(heading+"\n", ours)
	if err != nil {
		return nil, err
	}
	return state, vm.process.await(ctx, func() (bool, error) { return vm.monitor.migrated(ctx) })
}

// readState returns a heading followed by a VMM's state.
func readState(heading string, from io.Reader) ([]byte, error) {
	state := bytes.NewBufferString(heading)
	if _, err := state.ReadFrom(io.LimitReader(from, MaxState+1)); err != nil {
		return nil, err
	}
	if state.Len() > MaxState {
		return nil, fmt.Errorf("the state of the VM's devices is over %d MiB", MaxState>>20)
	}
	return state.Bytes(), nil
}
