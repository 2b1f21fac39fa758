package vmm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/memoryfile"
)

const (
	// cellSize is the unit of a working set. Linux maps that much of a cached file around each page that is touched.
	cellSize = 64 << 10
	// maxWorkingSet, in cells, keeps the cost of a resume from growing with the guest's memory.
	maxWorkingSet = (128 << 20) / cellSize
	// warmUp is how long after a resume the guest's first working set is taken.
	warmUp = 3 * time.Second
)

// CheckMapping returns an error unless this process may read a VMM's memory, as it must to capture a VM that has a
// MemoryFile.
func CheckMapping() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return err
	}
	if sets[0].Effective&(1<<unix.CAP_SYS_PTRACE) == 0 {
		return errors.New("CAP_SYS_PTRACE is missing; give it to the server, in a container with --cap-add SYS_PTRACE")
	}
	if scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); strings.TrimSpace(string(scope)) == "3" {
		return errors.New("kernel.yama.ptrace_scope is 3")
	}
	return nil
}

// mapping is a VMM's private mapping of a memory file. When the guest writes to a page, the kernel gives the VMM an
// anonymous copy of it. So the VMM's page tables show which pages have been written, and reading those pages never
// reads the file.
type mapping struct {
	size            int64
	regions         []region
	pagemap, memory *os.File
	firstWorkingSet atomic.Pointer[[]uint32]
}

// region is a part of the memory file that is mapped at consecutive addresses.
type region struct{ offset, address, size int64 }

// findMapping finds where a VMM has mapped its memory file, and starts to fetch the working set.
func findMapping(p *Process, spec Spec) (*mapping, error) {
	pid := p.cmd.Process.Pid
	regions, err := findRegions(pid, spec.MemoryFile, spec.MemoryBytes)
	if err != nil {
		return nil, fmt.Errorf("find the guest's memory in its VMM: %w", err)
	}
	m := &mapping{size: spec.MemoryBytes, regions: regions}
	if m.pagemap, err = os.Open(fmt.Sprintf("/proc/%d/pagemap", pid)); err != nil {
		return nil, err
	}
	if m.memory, err = os.Open(fmt.Sprintf("/proc/%d/mem", pid)); err != nil {
		_ = m.pagemap.Close()
		return nil, err
	}
	go func() {
		defer m.pagemap.Close()
		defer m.memory.Close()
		m.prefetch(p, spec.WorkingSet)
		select {
		case <-time.After(warmUp):
			_, touched, _ := m.scan() // A working set is only a hint.
			m.firstWorkingSet.Store(new(slices.Clone(touched[:min(len(touched), maxWorkingSet)])))
		case <-p.ended:
		}
		<-p.ended
	}()
	return m, nil
}

// findRegions returns regions that cover the file exactly once, in order.
func findRegions(pid int, file *memoryfile.File, size int64) (regions []region, err error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	all, err := process.ProcMaps()
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(m *procfs.ProcMap) bool { return m.Dev != file.Device() })
	slices.SortFunc(all, func(a, b *procfs.ProcMap) int { return int(a.Offset - b.Offset) })
	var covered int64
	for _, m := range all {
		if m.Offset != covered || !m.Perms.Private {
			return nil, errors.New("it is not mapped once and privately")
		}
		regions = append(regions, region{m.Offset, int64(m.StartAddr), int64(m.EndAddr - m.StartAddr)})
		covered += int64(m.EndAddr - m.StartAddr)
	}
	if covered != size {
		return nil, fmt.Errorf("%d of its %d bytes are mapped", covered, size)
	}
	return regions, nil
}

// locate returns the address of an offset in the file, and how many bytes follow it in its region.
func (m *mapping) locate(offset int64) (address, room int64) {
	for _, r := range m.regions {
		if offset < r.offset+r.size {
			return r.address + offset - r.offset, r.offset + r.size - offset
		}
	}
	return 0, 0
}

// prefetch has the kernel read some cells into its cache. Whatever it misses is read when the guest touches it.
func (m *mapping) prefetch(p *Process, cells []uint32) {
	_ = p.cmd.Process.WithHandle(func(pidfd uintptr) {
		for _, cell := range cells {
			address, room := m.locate(int64(cell) * cellSize)
			span := unix.RemoteIovec{Base: uintptr(address), Len: int(min(room, cellSize))}
			_, _, errno := unix.Syscall6(unix.SYS_PROCESS_MADVISE, pidfd, uintptr(unsafe.Pointer(&span)), 1,
				unix.MADV_WILLNEED, 0, 0)
			if errno != 0 {
				return
			}
		}
	})
}

// scan reports which pages the VMM has written, and lists the cells that it has touched.
func (m *mapping) scan() (written []bool, touched []uint32, err error) {
	// These are from the kernel's Documentation/admin-guide/mm/pagemap.rst.
	const entrySize, isPresent, isSwapped, isOfFile = 8, 1 << 63, 1 << 62, 1 << 61
	written = make([]bool, m.size/PageSize)
	buffer := make([]byte, 256<<10)
	for page := int64(0); page < int64(len(written)); {
		address, room := m.locate(page * PageSize)
		entries := buffer[:min(int64(len(buffer)), room/PageSize*entrySize)]
		if _, err := m.pagemap.ReadAt(entries, address/PageSize*entrySize); err != nil {
			return nil, nil, err
		}
		for ; len(entries) > 0; entries, page = entries[entrySize:], page+1 {
			entry := binary.NativeEndian.Uint64(entries)
			if entry&(isPresent|isSwapped) == 0 {
				continue
			}
			written[page] = entry&isOfFile == 0
			if cell := uint32(page * PageSize / cellSize); len(touched) == 0 || touched[len(touched)-1] != cell {
				touched = append(touched, cell)
			}
		}
	}
	return written, touched, nil
}

// capture describes the memory of a VM that is stopped. Its working set is all that it has touched, or if that is too
// much, what it touched first.
func (m *mapping) capture() (Memory, error) {
	written, touched, err := m.scan()
	if first := m.firstWorkingSet.Load(); len(touched) > maxWorkingSet && first != nil {
		touched = *first
	}
	return Memory{ReaderAt: m, Written: written, WorkingSet: touched[:min(len(touched), maxWorkingSet)]}, err
}

// ReadAt implements io.ReaderAt. It must be called only for pages that have been written.
func (m *mapping) ReadAt(p []byte, offset int64) (n int, err error) {
	for n < len(p) && err == nil {
		address, room := m.locate(offset + int64(n))
		if room == 0 {
			return n, io.EOF
		}
		var more int
		more, err = m.memory.ReadAt(p[n:min(int64(len(p)), int64(n)+room)], address)
		n += more
	}
	return n, err
}

// memoryInFile describes memory that is all in a sparse file.
func memoryInFile(f *os.File, size int64) (Memory, error) {
	memory := Memory{ReaderAt: f, Written: make([]bool, size/PageSize)}
	for hole := int64(0); hole < size; {
		data, err := f.Seek(hole, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		}
		if err == nil {
			hole, err = f.Seek(data, unix.SEEK_HOLE)
		}
		if err != nil {
			return Memory{}, err
		}
		for page := data / PageSize; page*PageSize < min(hole, size); page++ {
			memory.Written[page] = true
		}
	}
	return memory, nil
}
