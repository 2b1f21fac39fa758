package volume

import (
	"cmp"
	"encoding/binary"
	"hash/fnv"
	"slices"
	"sync"
	"syscall"

	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/vfs"
)

// slotTable numbers the inodes of a disk's checkpoints, as DotDir shows them. The high half of such a number is a slot,
// which stands for a checkpoint and for the high half of the real number. The low halves are the same.
//
// A slot's number is a hash, so that a restart seldom gives it to another checkpoint.
type slotTable struct {
	mu           sync.Mutex
	slots        map[vfs.Ino]slot
	byCheckpoint map[*Volume][]vfs.Ino

	// listed is the disk's checkpoints, newest first, as they were when a listing of them last began. Its mutex is held
	// while the catalog is asked for them.
	listMu lockorder.Mutex[lockorder.Volume]
	listed []listedCheckpoint
}

type slot struct {
	checkpoint *Volume
	high       vfs.Ino
}

type listedCheckpoint struct {
	name   string
	cookie vfs.Cookie
}

const lowHalf vfs.Ino = 1<<32 - 1

// number returns the virtual number of a checkpoint's inode.
func (t *slotTable) number(checkpoint *Volume, ino vfs.Ino) vfs.Ino {
	wanted, hash := slot{checkpoint, ino &^ lowHalf}, fnv.New32a()
	_, _ = hash.Write(binary.BigEndian.AppendUint64(nil, checkpoint.ID()))
	_, _ = hash.Write(binary.BigEndian.AppendUint64(nil, uint64(wanted.high)))
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.slots == nil {
		t.slots, t.byCheckpoint = map[vfs.Ino]slot{}, map[*Volume][]vfs.Ino{}
	}
	for n := hash.Sum32(); ; n++ {
		high := vfs.FirstVirtual | vfs.Ino(n)<<32
		other, taken := t.slots[high]
		if high == vfs.FirstVirtual || taken && other != wanted { // Slot zero holds the fixed inodes.
			continue
		}
		if !taken && !checkpoint.Removed() {
			t.slots[high] = wanted
			t.byCheckpoint[checkpoint] = append(t.byCheckpoint[checkpoint], high)
		}
		return high | ino&lowHalf
	}
}

// resolve undoes number. The checkpoint is nil if no slot has the number.
func (t *slotTable) resolve(ino vfs.Ino) (checkpoint *Volume, real vfs.Ino) {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := t.slots[ino&^lowHalf]
	return found.checkpoint, found.high | ino&lowHalf
}

// ForgetCheckpoint frees the virtual inode numbers of one of the disk's checkpoints, which has been retired.
func (v *Volume) ForgetCheckpoint(checkpoint *Volume) {
	t := &v.slots
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, high := range t.byCheckpoint[checkpoint] {
		delete(t.slots, high)
	}
	delete(t.byCheckpoint, checkpoint)
}

func checkpointCookie(checkpoint *Volume) vfs.Cookie {
	return firstCookie + vfs.Cookie(checkpoint.ID())
}

// listCheckpoints returns up to limit of the disk's checkpoints that follow a cookie, newest first.
func (v *Volume) listCheckpoints(after vfs.Cookie, limit int) (entries []vfs.DirEntry) {
	for _, listed := range v.checkpointsAfter(after) {
		if len(entries) == limit {
			break
		}
		checkpoint := v.group.Catalog.CheckpointOf(v, listed.name)
		if checkpoint != nil && checkpointCookie(checkpoint) == listed.cookie {
			entries = append(entries, vfs.DirEntry{
				Name: listed.name, Ino: v.slots.number(checkpoint, vfs.Root),
				Type: syscall.S_IFDIR, Cookie: listed.cookie,
			})
		}
	}
	return entries
}

// checkpointsAfter returns the checkpoints that follow a cookie, some of which may have been removed. Only the first
// page of a listing sorts them. Later pages need not, since a checkpoint that is made meanwhile comes before their
// cookies.
func (v *Volume) checkpointsAfter(after vfs.Cookie) []listedCheckpoint {
	newestFirst := func(c listedCheckpoint, cookie vfs.Cookie) int { return cmp.Compare(cookie, c.cookie) }
	v.slots.listMu.Lock()
	defer v.slots.listMu.Unlock()
	if after < firstCookie || v.slots.listed == nil {
		listed := []listedCheckpoint{}
		for _, c := range v.group.Catalog.CheckpointsOf(v) {
			listed = append(listed, listedCheckpoint{c.Name(), checkpointCookie(c)})
		}
		slices.SortFunc(listed, func(a, b listedCheckpoint) int { return newestFirst(a, b.cookie) })
		v.slots.listed = listed
	}
	if after < firstCookie {
		return v.slots.listed
	}
	next, _ := slices.BinarySearchFunc(v.slots.listed, after-1, newestFirst)
	return v.slots.listed[next:]
}
