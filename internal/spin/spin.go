// Package spin keeps a thread awake for a request that is about to arrive. That suits a client which sends one request
// straight after the reply to another, since waking a CPU costs about as much as the wait.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// spinners counts the process's threads that are spinning. They never take more than half of its CPUs.
var spinners atomic.Int32

// Await returns once a descriptor can be read, or at the deadline. It returns at once if too many others are spinning.
func Await(fd int, deadline time.Time) {
	defer spinners.Add(-1)
	if int(spinners.Add(1)) > runtime.GOMAXPROCS(0)/2 {
		return
	}
	for !Readable(fd) && time.Now().Before(deadline) {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // The client may be waiting for this CPU.
	}
}

// Readable reports whether a read of a descriptor would return at once.
func Readable(fd int) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
	return ready > 0
}
