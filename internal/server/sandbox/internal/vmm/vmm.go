// Package vmm runs one virtual machine, on QEMU or Firecracker. It knows nothing of disks' names, tenants or where
// memory is stored.
//
// Each VMM runs in a network namespace of its own, whose one link leads to its guest. What a guest or a VMM can reach
// is therefore only what the caller listens on there.
package vmm

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/memoryfile"
)

// Runtime starts VMs.
type Runtime interface {
	// Launch returns a VM that has not yet run.
	Launch(ctx context.Context, spec Spec) (VM, error)
	// Version names the VMM that Launch would run, as in "QEMU 7.2.22". It is empty if that cannot be run.
	Version(ctx context.Context) string
}

// VM is a virtual machine. Only the methods of its Process are safe for concurrent use.
type VM interface {
	// Run starts the guest, or resumes it.
	Run(ctx context.Context) error
	// Capture stops the guest, with no write to its disk in progress, and passes it to keep. Its memory can be read
	// only until keep returns.
	Capture(ctx context.Context, keep func(Capture) error) error
	Process() *Process
}

// ErrUnsavableDevice is the error of a Capture that one of the VM's Devices does not allow.
var ErrUnsavableDevice = errors.New("it has a device whose state cannot be saved")

// Capture is all that is needed to resume a VM, apart from its disk.
type Capture struct {
	// Version names the VMM that saved the state, as Runtime.Version does.
	Version string
	State   []byte
	Memory  Memory
}

// PageSize is the size of a page of memory.
const PageSize = 4 << 10

// Memory is the memory of a VM that is stopped.
type Memory struct {
	io.ReaderAt
	// Written has an element for each page. A page that is not written is as it is in the VM's MemoryFile, or holds
	// zeros if the VM has none.
	Written []bool
	// WorkingSet says what a resume should fetch first.
	WorkingSet []uint32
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
	// State is what Capture gave, or nil to boot. It comes with either a MemoryFile or a Memory.
	State []byte
	// MemoryFile is mapped privately, and so read as the guest touches it. The VM is killed if a read fails. It cannot
	// go with Devices, which may need memory that is shared, and may have memory of their own.
	MemoryFile *memoryfile.File
	WorkingSet []uint32
	// Memory writes a copy of the whole memory.
	Memory Fill
}

// MaxState is the largest size of a VM's state, not counting its memory.
const MaxState = 64 << 20

const guestMAC = "06:00:c6:12:00:02"

// commandLine returns the kernel's command line. It makes a guest that panics or reboots end its VM.
func (s Spec) commandLine() string {
	return strings.TrimSpace(
		"console=ttyS0 quiet panic=-1 reboot=k root=/dev/vda rw rootflags=discard init=/sbin/coppice-guest " +
			s.BootArgs)
}

var versionNumber = regexp.MustCompile(`\d+\.\d+\.\d+`)

// versionOf asks a VMM's program for its version.
func versionOf(ctx context.Context, name, program string) string {
	output, _ := exec.CommandContext(ctx, program, "--version").Output() // A failure leaves no number to find.
	if number := versionNumber.Find(output); number != nil {
		return name + " " + string(number)
	}
	return ""
}
