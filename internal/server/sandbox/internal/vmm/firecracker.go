package vmm

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"

	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/socket"
)

// Firecracker works in a folder, which is its jail if there is a jailer. A snapshot holds its disk's path, so all of
// its paths are relative and the same for every VM.
type Firecracker struct {
	Program string
	// Jailer defaults to the one beside Program or on PATH, if there is one. It may be NoJailer.
	Jailer string
	// AsRoot has it run as root where there is no jailer. Otherwise it runs as a user of its own.
	AsRoot bool
}

type firecrackerVM struct {
	process *Process
	folder  *os.Root // The VMM can write here, so links must not be followed out of it.
	user    int
	api     net.Conn // connected once, before the guest has run
	replies *bufio.Reader
	booted  bool
	jailed  bool

	memoryBytes int64
	mapping     *mapping // nil unless the VM has a MemoryFile
}

const apiSocket, diskNode = "api.sock", "disk"

// Version implements Runtime.
func (f Firecracker) Version(ctx context.Context) string {
	return versionOf(ctx, "Firecracker", f.Program)
}

// Launch implements Runtime.
func (f Firecracker) Launch(ctx context.Context, spec Spec) (VM, error) {
	if err := kernel.CheckKVM(); err != nil {
		return nil, fmt.Errorf("the runtime firecracker needs KVM, and qemu does not: %w", err)
	}
	vm := &firecrackerVM{booted: spec.State != nil, memoryBytes: spec.MemoryBytes}
	defer unmountLeftover(spec.Folder) // Firecracker keeps the memory file that it has mapped.
	if err := vm.start(f, spec); err != nil {
		return nil, err
	}
	err := vm.process.Explain(vm.process.await(ctx, func() (bool, error) {
		vm.api, _ = socket.Dial(ctx, vm.folder.Name(), apiSocket) // This fails until the VMM listens.
		return vm.api != nil, nil
	}))
	if err != nil && vm.jailed {
		err = fmt.Errorf("%w\nthe jailer needs a static Firecracker of its own release; "+
			"serve --jailer none goes without it", err)
	}
	if err == nil {
		go func() {
			<-vm.process.Ended()
			_ = vm.api.Close()
		}()
		vm.replies = bufio.NewReader(vm.api)
		if vm.booted {
			err = vm.restore(ctx, spec)
		} else {
			err = vm.configure(ctx, spec)
		}
	}
	if err != nil {
		vm.process.Kill()
		return nil, err
	}
	return vm, nil
}

// shareFiles creates files that the VMM can open by name, until release is called. A file that the VMM has mapped or
// opened stays usable after that.
func (vm *firecrackerVM) shareFiles(fills map[string]Fill) (files map[string]*os.File, release func(), err error) {
	files = map[string]*os.File{}
	for name, fill := range fills {
		if err == nil {
			files[name], err = vm.folder.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
		}
		if err == nil {
			err = files[name].Chown(vm.user, vm.user)
		}
		if err == nil && fill != nil {
			err = fill(files[name])
		}
	}
	return files, func() {
		for name, f := range files {
			_ = f.Close()
			_ = vm.folder.Remove(name) // If this fails, the file goes with the folder.
		}
	}, err
}

func (vm *firecrackerVM) configure(ctx context.Context, spec Spec) error {
	fills := map[string]Fill{"kernel": spec.Kernel}
	source := object{"kernel_image_path": "kernel", "boot_args": spec.commandLine()}
	if spec.Initrd != nil {
		fills["initrd"], source["initrd_path"] = spec.Initrd, "initrd"
	}
	_, release, err := vm.shareFiles(fills)
	defer release() // Firecracker keeps the files open.
	if err != nil {
		return err
	}
	machine := object{"vcpu_count": spec.CPUs, "mem_size_mib": spec.MemoryBytes >> 20}
	network := object{"iface_id": "eth0", "host_dev_name": tapName, "guest_mac": guestMAC}
	if err := vm.call(ctx, http.MethodPut, "/machine-config", machine); err != nil {
		return err
	}
	if err := vm.call(ctx, http.MethodPut, "/boot-source", source); err != nil {
		return err
	}
	if err := vm.call(ctx, http.MethodPut, "/network-interfaces/eth0", network); err != nil {
		return err
	}
	return vm.call(ctx, http.MethodPut, "/drives/root", object{
		"drive_id": "root", "path_on_host": diskNode, "is_root_device": true, "is_read_only": false,
		"cache_type": "Writeback", // With the default, a guest's fsync does nothing.
	})
}

func (vm *firecrackerVM) call(ctx context.Context, method, path string, body object) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	return vm.request(ctx, method, path, text, nil)
}

// request decodes the body of a successful response into result, if there is one.
func (vm *firecrackerVM) request(ctx context.Context, method, path string, text []byte, result any) error {
	defer interruptOnCancel(ctx, vm.api)()
	request, err := http.NewRequestWithContext(ctx, method, "http://localhost"+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	if err := request.Write(vm.api); err != nil {
		return vm.process.Explain(err)
	}
	response, err := http.ReadResponse(vm.replies, request)
	if err != nil {
		return vm.process.Explain(err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNoContent {
		return nil
	}
	reply := json.NewDecoder(io.LimitReader(response.Body, 4<<10))
	if response.StatusCode == http.StatusOK {
		return reply.Decode(result)
	}
	var fault struct {
		Message string `json:"fault_message"`
	}
	err = reply.Decode(&fault)
	return errors.Join(fmt.Errorf("the VMM refused %s: %s", path, fault.Message), err)
}

func (vm *firecrackerVM) Process() *Process { return vm.process }

func (vm *firecrackerVM) Run(ctx context.Context) error {
	if vm.booted {
		return vm.call(ctx, http.MethodPatch, "/vm", object{"state": "Resumed"})
	}
	vm.booted = true
	return vm.call(ctx, http.MethodPut, "/actions", object{"action_type": "InstanceStart"})
}
