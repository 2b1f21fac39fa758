// Package vmm runs one virtual machine, on QEMU or Firecracker. It knows nothing of disks' names, tenants or stored
// memory.
//
// Each VMM runs in a network namespace of its own, whose one link leads to its guest. What a guest or a VMM can reach
// is therefore only what the caller listens on there.
package vmm

import (
	"context"
	"os"
	"strings"
)

// Runtime starts VMs.
type Runtime interface {
	// Launch returns a VM that has not yet run.
	Launch(ctx context.Context, spec Spec) (VM, error)
}

// VM is a virtual machine. Only the methods of its Process are safe for concurrent use.
type VM interface {
	// Run starts the guest, or resumes it.
	Run(ctx context.Context) error
	// Capture stops the guest, with no write to its disk in progress, and passes its state and memory to keep. They are
	// valid only until keep returns.
	Capture(ctx context.Context, keep func(state []byte, memory *os.File) error) error
	Process() *Process
}

// Fill writes a file's content. The file is empty, or for memory has its size and is all holes.
type Fill func(*os.File) error

// Spec describes a VM.
type Spec struct {
	CPUs        int
	MemoryBytes int64
	BootArgs    string
	// Devices are extra -device arguments for QEMU.
	Devices []string
	// Disk is the path of a block device.
	Disk    string
	Network *Network
	// Folder is an empty directory for this VM alone.
	Folder string
	// Kernel and Initrd write the boot files. Initrd may be nil.
	Kernel, Initrd Fill
	// State and Memory are what Capture gave, or nil to boot.
	State  []byte
	Memory Fill
}

// MaxState is the largest size of a VM's state, not counting its memory.
const MaxState = 64 << 20

const guestMAC = "06:00:c6:12:00:02"

// commandLine returns the kernel's command line. It makes a guest that panics or reboots end its VM.
func (s Spec) commandLine() string {
	return strings.TrimSpace(
		"console=ttyS0 quiet panic=-1 reboot=k root=/dev/vda rw init=/sbin/coppice-guest " + s.BootArgs)
}
