package fuse

import (
	"maps"
	"sync"
	"syscall"

	"github.com/coppicefs/coppice/vfs"
)

// dirNames remembers the directories that the kernel knows, since the event for a removal must say whether it was of
// one. The zero value is empty.
type dirNames struct {
	mu     sync.Mutex
	byIno  map[vfs.Ino]vfs.Notice
	byName map[vfs.Notice]vfs.Ino
}

// note follows each answer that gives the kernel a name.
func (d *dirNames) note(parent vfs.Ino, name string, attr vfs.Attr) {
	if !attr.IsDir() {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byIno == nil {
		d.byIno, d.byName = map[vfs.Ino]vfs.Notice{}, map[vfs.Notice]vfs.Ino{}
	}
	d.remove(attr.Ino)
	at := vfs.Notice{Ino: parent, Name: name}
	d.byIno[attr.Ino], d.byName[at] = at, attr.Ino
}

// rename follows a rename through the mount, after which the kernel does not ask for the new name.
func (d *dirNames) rename(from, to vfs.Notice) {
	d.mu.Lock()
	ino := d.byName[from]
	d.mu.Unlock()
	if ino != 0 {
		d.note(to.Ino, to.Name, vfs.Attr{Ino: ino, Mode: syscall.S_IFDIR})
	}
}

func (d *dirNames) forget(ino vfs.Ino) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.remove(ino)
}

// remove needs mu.
func (d *dirNames) remove(ino vfs.Ino) {
	if at := d.byIno[ino]; d.byName[at] == ino {
		delete(d.byName, at)
	}
	delete(d.byIno, ino)
}

func (d *dirNames) has(ino vfs.Ino) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, found := d.byIno[ino]
	return found || ino == vfs.Root
}

func (d *dirNames) wasDir(at vfs.Notice) bool { return d.at(at) != 0 }

// at returns the directory that has a name, or zero.
func (d *dirNames) at(name vfs.Notice) vfs.Ino {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.byName[name]
}

// all returns the name of each directory that still has one.
func (d *dirNames) all() map[vfs.Ino]vfs.Notice {
	d.mu.Lock()
	defer d.mu.Unlock()
	names := maps.Clone(d.byIno)
	maps.DeleteFunc(names, func(ino vfs.Ino, name vfs.Notice) bool { return d.byName[name] != ino })
	return names
}

func (d *dirNames) depthOf(ino vfs.Ino) (depth int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for ; ino != 0 && depth <= len(d.byIno); ino = d.byIno[ino].Ino { // Names that are out of date may form a loop.
		depth++
	}
	return depth
}
