package uncached

import (
	"os"

	"golang.org/x/sys/unix"
)

// Alignment is what ReadDirect wants of an offset, a length and a buffer. Go gives it to any large buffer.
const Alignment = 4 << 10

// ReadDirect is ReadAt for a third of the CPU, if the read is aligned. It goes to the disk even for what is
// cached, and suits only a file that nobody writes to, on a descriptor that nobody shares.
func ReadDirect(f *os.File, p []byte, offset int64) (int, error) {
	direct := func(fd int, buffers [][]byte, offset int64, _ int) (int, error) {
		if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT); err != nil {
			return 0, err
		}
		defer func() { _, _ = unix.FcntlInt(f.Fd(), unix.F_SETFL, 0) }()
		return unix.Preadv(fd, buffers, offset)
	}
	return transfer(f, direct, f.ReadAt, p, offset)
}
