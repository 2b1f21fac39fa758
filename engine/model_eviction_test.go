package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// evictionStep makes a disk hot, evicts what else the host has of it, and reads it again. The power may fail, the host
// may return an error, and a file of the cache may be damaged on the way.
func (h *modelRun) evictionStep(disk Ref) error {
	h.trail = append(h.trail, "heat and evict")
	if err := h.compareDisk(disk, 3); err != nil {
		return err
	}
	if err := h.e.Flush(context.Background()); err != nil || h.host.lostPower() {
		return err
	}
	h.noteFlush()
	if h.rng.IntN(4) == 0 {
		h.host.planTrouble(h.rng.IntN(30), h.rng.IntN(2) == 0)
	}
	h.e.store.Probe().Evict(int64(MinCacheSize >> h.rng.IntN(8)))
	h.e.store.Trees().Trim(0)
	if h.rng.IntN(3) == 0 {
		damageCacheFile(h.host.mem, h.rng)
	}
	return h.compareDisk(disk, 1+h.rng.IntN(4))
}

// compareDisk reads all of a disk so many times. It fails with ErrDamaged if the disk differs from the model.
func (h *modelRun) compareDisk(disk Ref, times int) error {
	want := h.model[disk].describe(disk.String())
	slices.Sort(want)
	for range times {
		s, err := h.e.OpenFiles(context.Background(), disk, OpenOptions{ReadOnly: true})
		if err != nil {
			return err
		}
		got, err := describeFiles(s, disk.String(), Root)
		if err = errors.Join(err, s.Close()); err != nil {
			return err
		}
		if diff := difference(got, want); len(diff) > 0 {
			return fmt.Errorf("%w: %s differs from the model: %q", ErrDamaged, disk, diff)
		}
	}
	return nil
}

// damageCacheFile changes one byte of one file of a host's cache. The host may be using the file, or deleting it.
func damageCacheFile(mem *vfs.MemFS, rng *rand.Rand) {
	choice, place := rng.Uint32(), rng.Uint32()
	names, _ := mem.List("data/cache")
	if len(names) == 0 {
		return
	}
	slices.Sort(names)
	file, err := mem.OpenReadWrite("data/cache/"+names[int(choice)%len(names)], vfs.WriteCategoryUnspecified)
	if err != nil {
		return
	}
	defer file.Close()
	if content, _ := io.ReadAll(file); len(content) > 0 {
		at := int(place) % len(content)
		must(file.WriteAt([]byte{^content[at]}, int64(at)))
	}
}
