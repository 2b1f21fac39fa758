package vmm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/memoryfile"
)

const (
	testCells, brokenCell = 256, 200
	// mapVariable makes the test program map a file, in place of a VMM.
	mapVariable = "COPPICE_TEST_MAP"
)

func TestMain(m *testing.M) {
	if path := os.Getenv(mapVariable); path != "" {
		actAsVMM(path)
	}
	m.Run()
}

// actAsVMM maps a file in two regions, as Firecracker does. For each line of its input, it adds a number to the first
// byte of a page, unless that number is 0, and prints the byte.
func actAsVMM(path string) {
	const half = testCells * cellSize / 2
	fd, err := unix.Open(path, unix.O_RDONLY, 0)
	var regions [2][]byte
	for i := 0; i < len(regions) && err == nil; i++ {
		regions[i], err = unix.Mmap(fd, int64(i*half), half, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	}
	for fmt.Println(0); err == nil; {
		var page, add int
		if _, err = fmt.Scan(&page, &add); err == nil {
			first := &regions[page*PageSize/half][page*PageSize%half]
			if add != 0 {
				*first += byte(add)
			}
			fmt.Println(*first)
		}
	}
	os.Exit(1)
}

// numberedCells is memory in which each byte is the number of its cell. It notes the cells that are read.
type numberedCells struct{ read sync.Map }

func (c *numberedCells) ReadAt(p []byte, offset int64) (int, error) {
	for i := range p {
		cell := (int(offset) + i) / cellSize
		if cell == brokenCell {
			return i, errors.New("the disk is broken")
		}
		if p[i] = byte(cell); i%PageSize == 0 {
			c.read.Store(cell, true)
		}
	}
	return len(p), nil
}

func (c *numberedCells) wasRead(cell int) bool {
	_, found := c.read.Load(cell)
	return found
}

func TestAMappingFetchesItsWorkingSetAndFindsWhatWasWritten(t *testing.T) {
	if os.Geteuid() != 0 || CheckMapping() != nil {
		t.Skip("this needs root")
	}
	const pagesPerCell = cellSize / PageSize
	content := &numberedCells{}
	file, err := memoryfile.New(content, testCells*cellSize)
	require.NoError(t, err)
	defer file.Close()
	network, err := NewNetwork()
	require.NoError(t, err)
	defer network.Close()
	spec := Spec{
		CPUs: 1, MemoryBytes: testCells * cellSize, Network: network, Folder: t.TempDir(),
		MemoryFile: file, WorkingSet: []uint32{10, 250},
	}
	dir := filepath.Join(spec.Folder, "firecracker", jailID, "root")
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, mountMemory(file, dir))
	defer unmountLeftover(spec.Folder)

	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command("/usr/bin/env", mapVariable+"="+filepath.Join(dir, mappedFile), self)
	requests, err := cmd.StdinPipe()
	require.NoError(t, err)
	process, err := start(command{Cmd: cmd}, spec, func() {})
	require.NoError(t, err)
	defer process.Kill()
	await := func(done func() bool) { require.Eventually(t, done, time.Minute, time.Millisecond) }
	awaitOutput := func(want string) {
		await(func() bool { return process.ConsoleTail() == want })
	}
	awaitOutput("0")
	unmountLeftover(spec.Folder)
	require.NoError(t, os.Remove(filepath.Join(dir, mappedFile)))

	m, err := findMapping(process, spec)
	require.NoError(t, err)
	await(func() bool { return content.wasRead(10) && content.wasRead(250) })
	require.False(t, content.wasRead(50))

	// It reads one page, and writes the two on either side of the boundary between its regions.
	const boundary = testCells / 2 * pagesPerCell
	_, err = fmt.Fprintln(requests, 50*pagesPerCell+8, 0, boundary-1, 100, boundary, 100)
	require.NoError(t, err)
	awaitOutput("0\n50\n227\n228")
	memory, err := m.capture()
	require.NoError(t, err)
	written := make([]bool, testCells*pagesPerCell)
	written[boundary-1], written[boundary] = true, true
	require.Equal(t, written, memory.Written)
	require.Subset(t, memory.WorkingSet, []uint32{50, 127, 128})
	require.NotContains(t, memory.WorkingSet, uint32(10))
	want := append(bytes.Repeat([]byte{127}, PageSize), bytes.Repeat([]byte{128}, PageSize)...)
	want[0], want[PageSize] = 227, 228
	got, err := io.ReadAll(io.NewSectionReader(memory, (boundary-1)*PageSize, 2*PageSize))
	require.NoError(t, err)
	require.Equal(t, want, got)

	_, err = fmt.Fprintln(requests, brokenCell*pagesPerCell, 0)
	require.NoError(t, err)
	<-process.Ended()
	require.Equal(t, "its stored memory could not be read: the disk is broken", process.Outcome())
	require.Equal(t, "0\n50\n227\n228", process.ConsoleTail())
}
