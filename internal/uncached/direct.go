package uncached

import "golang.org/x/sys/unix"

// Alignment is the alignment that ReadDirect needs of an offset, a length and a buffer. Go aligns any large buffer so.
const Alignment = 4 << 10

// ReadDirect is like ReadAt, but uses O_DIRECT if the read is aligned, which takes a third of the CPU. It goes to the
// disk even for cached bytes, and suits only bytes that nobody is writing, on a descriptor that nobody shares.
func ReadDirect(f File, p []byte, offset int64) (int, error) {
	return transfer(f, direct(unix.Preadv), f.ReadAt, p, offset)
}

// WriteDirect is like WriteAt, but uses O_DIRECT for as much as is aligned. It waits for the disk, and suits only a
// descriptor that nobody shares.
func WriteDirect(f File, p []byte, offset int64) (int, error) {
	rest := func(p []byte, offset int64) (int, error) { return WriteAt(f, p, offset) }
	aligned := func(fd int, buffers [][]byte, offset int64) (int, error) {
		return unix.Pwrite(fd, buffers[0][:len(buffers[0])&-Alignment], offset)
	}
	return transfer(f, direct(aligned), rest, p, offset)
}

// direct returns a call that has O_DIRECT set while it runs.
func direct(call func(int, [][]byte, int64) (int, error)) func(int, [][]byte, int64, int) (int, error) {
	return func(fd int, buffers [][]byte, offset int64, _ int) (int, error) {
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_DIRECT); err != nil {
			return 0, err
		}
		defer func() { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, 0) }()
		return call(fd, buffers, offset)
	}
}
