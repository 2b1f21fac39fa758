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

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/kernel"
)

// QEMU is given descriptors and no paths, so it runs as a user who owns nothing. The guest's memory is a file that QEMU
// shares with this process, and leaves out of the state that it saves. That state is stored after a line with the
// machine type and the accelerator.
type QEMU struct {
	Program string
	// DevicesAsRoot has it run as root for a VM with Devices, so that it can open the host's own.
	DevicesAsRoot bool
}

type qemuVM struct {
	process *Process
	monitor *monitor
	memory  *os.File
	model   model
}

// model holds the settings that must stay the same for a VM to be resumed.
type model struct{ machine, accelerator string }

// hasKVM reports whether /dev/kvm is backed by hardware. Other kinds do not boot ordinary kernels.
var hasKVM = sync.OnceValue(func() bool { return kernel.CheckKVM() == nil })

// Launch implements Runtime.
func (q QEMU) Launch(ctx context.Context, spec Spec) (_ VM, err error) {
	vm := &qemuVM{model: model{"q35", "tcg"}}
	heading, state, _ := bytes.Cut(spec.State, []byte("\n"))
	if spec.State != nil {
		vm.model.machine, vm.model.accelerator, _ = strings.Cut(string(heading), " ")
	} else if hasKVM() {
		vm.model.accelerator = "kvm"
	}
	if vm.memory, err = memoryFile("memory", func(f *os.File) error {
		return f.Truncate(spec.MemoryBytes)
	}); err != nil {
		return nil, err
	}
	var filling errgroup.Group
	if spec.State != nil { // QEMU does not touch the memory before it has the state.
		filling.Go(func() error { return spec.Memory(vm.memory) })
	}
	if err := vm.start(q, spec); err != nil {
		_ = filling.Wait()
		_ = vm.memory.Close()
		return nil, err
	}
	err = vm.process.Explain(vm.handshake(ctx))
	if err != nil && len(spec.Devices) > 0 && !q.DevicesAsRoot {
		err = fmt.Errorf("%w\nQEMU is not root, which a device of the host may need; "+
			"serve --vmm-as-root allows that", err)
	}
	fillErr := filling.Wait()
	err = cmp.Or(err, fillErr)
	if err == nil && spec.State != nil {
		err = vm.process.Explain(vm.restore(ctx, state))
	}
	if err != nil {
		vm.process.Kill()
		return nil, err
	}
	return vm, nil
}

func memoryFile(name string, fill Fill) (*os.File, error) {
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

func (vm *qemuVM) start(q QEMU, spec Spec) (err error) {
	var inherited descriptors
	var qmp, tap *os.File
	memory := inherited.add(vm.memory, nil)
	defer func() {
		for _, f := range inherited.files[1:] {
			_ = f.Close() // QEMU has its own copies.
		}
	}()
	vm.monitor, qmp, err = newMonitor()
	monitor := inherited.add(qmp, err)
	err = spec.Network.inside(func() (err error) {
		tap, err = openTap()
		return err
	})
	link := inherited.add(tap, err)
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio", "-S",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		"-machine", vm.model.machine + ",memory-backend=ram,sata=off,smbus=off,smm=off,vmport=off",
		"-accel", vm.model.accelerator, "-cpu", "max",
		"-smp", fmt.Sprint(spec.CPUs), "-m", fmt.Sprint(spec.MemoryBytes >> 20),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,share=on,size=%d,mem-path=%s", spec.MemoryBytes,
			ownPath(memory)),
		"-chardev", fmt.Sprint("socket,id=qmp,fd=", monitor), "-mon", "chardev=qmp,mode=control",
		"-netdev", fmt.Sprint("tap,id=net,fd=", link), "-device", "virtio-net-pci,netdev=net,romfile=,mac=" + guestMAC,
		"-add-fd", fmt.Sprint("set=1,fd=", inherited.add(os.OpenFile(spec.Disk, os.O_RDWR|unix.O_DIRECT, 0))),
		"-blockdev",
		"driver=host_device,node-name=root,filename=/dev/fdset/1,cache.direct=on,discard=unmap,locking=off",
		"-device", "virtio-blk-pci,drive=root,werror=report",
		"-kernel", ownPath(inherited.add(memoryFile("kernel", spec.Kernel))), "-append", spec.commandLine(),
	}
	if spec.Initrd != nil {
		args = append(args, "-initrd", ownPath(inherited.add(memoryFile("initrd", spec.Initrd))))
	}
	if spec.State != nil {
		args = append(args, "-incoming", "defer")
	}
	for _, device := range spec.Devices {
		args = append(args, "-device", device)
	}
	user, err := q.user(spec, vm.model)
	release := func() {
		if vm.monitor != nil {
			_ = vm.monitor.conn.Close()
			_ = vm.memory.Close()
		}
	}
	if err := cmp.Or(err, inherited.err); err != nil {
		release()
		return err
	}
	cmd := exec.Command(q.Program, args...)
	cmd.Dir, cmd.ExtraFiles = "/", inherited.files
	vm.process, err = start(cmd, spec, user, release)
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

func (vm *qemuVM) Capture(ctx context.Context, keep func([]byte, *os.File) error) error {
	if err := vm.monitor.call(ctx, "stop", nil, nil); err != nil {
		return err
	}
	ours, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ours.Close()
	defer interruptOnCancel(ctx, ours)()
	if err := vm.monitor.migrate(ctx, "migrate", theirs); err != nil {
		return err
	}
	state := bytes.NewBufferString(vm.model.machine + " " + vm.model.accelerator + "\n")
	if _, err := state.ReadFrom(io.LimitReader(ours, MaxState)); err != nil {
		return err
	}
	if state.Len() > MaxState {
		return fmt.Errorf("the state of the VM's devices is over %d MiB", MaxState>>20)
	}
	if err := vm.process.await(ctx, func() (bool, error) { return vm.monitor.migrated(ctx) }); err != nil {
		return err
	}
	return keep(state.Bytes(), vm.memory)
}
