package uncached

import (
	"os"

	"golang.org/x/sys/unix"
)

// Alignment is the alignment that ReadDirect needs of an offset, a length and a buffer. Go aligns any large buffer so.
const Alignment = 4 << 10

// ReadDirect is like ReadAt, but uses O_DIRECT if the read is aligned, which takes a third of the CPU. It goes to the
// disk even for cached bytes, and suits only a file that nobody writes to, on a descriptor that nobody shares.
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
