package vmm

import (
	"fmt"
	"os/exec"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// This file gets QEMU to map a MemoryFile that it cannot write to.
//
// QEMU opens its memory for writing even to map it privately, and only from 8.2 can it be told not to. With such a
// descriptor, a QEMU that its guest had taken over could change the cached pages that every fork shares. So QEMU gets a
// read-only descriptor as its standard input, and a seccomp filter has that one call of open return 0.
//
// The filter is not what protects the file. Its mount is read-only, so a call that the filter lets through fails.

// withMemoryAsInput returns a command that opens an inherited MemoryFile as its standard input, and then becomes qemu.
// A shell does that, since the serving process must not open the file.
//
// QEMU's usual console would read from standard input. So the file's number is reused for a console that only writes.
func withMemoryAsInput(qemu *exec.Cmd, memory int) *exec.Cmd {
	script := fmt.Sprintf(`exec "$@" < %s %d>&1`, ownPath(memory), memory)
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "sh", qemu.Path}, qemu.Args[1:]...)...)
	cmd.Args = append(cmd.Args, "-add-fd", fmt.Sprint("set=2,fd=", memory),
		"-chardev", "file,id=console,path=/dev/fdset/2,append=on", "-serial", "chardev:console")
	cmd.Err = qemu.Err
	return cmd
}

// redirectMemoryOpen installs the filter for the calling thread and the programs that it starts. The filter knows
// QEMU's call by its flags, which are O_RDWR alone. Every other open by QEMU or by Go has O_CLOEXEC too.
func redirectMemoryOpen() error {
	// These are the offsets of fields of the kernel's struct seccomp_data.
	const number, secondArgument, thirdArgument = 0, 24, 32
	// These are for x86-64. The C library musl calls open with O_LARGEFILE, and glibc calls openat without it.
	const open, openat, largeFile = 2, 257, 0x8000
	instructions, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: number, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: open, SkipFalse: 2},
		bpf.LoadAbsolute{Off: secondArgument, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.O_RDWR | largeFile, SkipTrue: 3, SkipFalse: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: openat, SkipFalse: 3},
		bpf.LoadAbsolute{Off: thirdArgument, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.O_RDWR, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO}, // With no error number, the call returns 0.
		bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	})
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(instructions))
	for i, raw := range instructions {
		filter[i] = unix.SockFilter{Code: raw.Op, Jt: raw.Jt, Jf: raw.Jf, K: raw.K}
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return fmt.Errorf("install a seccomp filter for QEMU: %w", errno)
	}
	return nil
}
