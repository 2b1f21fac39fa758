package kernel

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// MarkAsFlusher tells the kernel that write-back depends on this process, which must therefore never be made to wait
// for it. It needs CAP_SYS_RESOURCE, Linux 5.6 and a build without cgo.
func MarkAsFlusher() {
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_IO_FLUSHER, 1, 0) // CheckFlusher reports a failure.
}

// Unmarked runs work without the mark that MarkAsFlusher sets, which a child would inherit. The caller has locked its
// thread.
func Unmarked(work func() error) error {
	marked, _ := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0) // A thread that may not ask is not marked.
	if marked != 1 {
		return work()
	}
	if err := unix.Prctl(unix.PR_SET_IO_FLUSHER, 0, 0, 0, 0); err == nil {
		defer func() { _ = unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0) }() // It was allowed before.
	}
	return work()
}

// CheckFlusher returns an error unless MarkAsFlusher has what it needs.
func CheckFlusher() error {
	if _, err := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0); err != nil {
		return refusal("CAP_SYS_RESOURCE is missing; " +
			"give it to the server and to attach, in a container with --cap-add SYS_RESOURCE")
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_GETPID, 0, 0, 0); errno != 0 {
		return refusal("this program was built with cgo; build it with CGO_ENABLED=0, as make does")
	}
	return nil
}
