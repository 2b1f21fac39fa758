// Package inotify finds out which inodes programs are watching, and raises events for them.
//
// The kernel raises an event only for a system call. So to tell watchers of a change that did not come through their
// mount, a child process repeats the change there, and the mount answers it with no effect. That is a process of its
// own because a process must never wait on a mount that it serves: if it were killed meanwhile, the waiting thread
// would keep the connection open, and everything that uses the mount would hang.
package inotify

import (
	"encoding/binary"
	"encoding/hex"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Watched maps the watched inodes of one file system to their generations.
type Watched map[uint64]uint32

// Device names a file system, as its line in the mount table does.
type Device struct{ Major, Minor int }

// After a search, the next waits for this multiple of the time that the search took.
const (
	pauseIfWatched = 3
	pauseOtherwise = 15
	maxPause       = time.Second
)

// searches lets all of a process's mounts share each search.
var searches struct {
	sync.Mutex
	began, next time.Time
	found       map[Device]Watched
}

// Watches returns what inotify and fanotify watch on a FUSE file system, as of some moment since a given time. It sees
// only the processes that this one may inspect.
func Watches(device Device, since time.Time) Watched {
	searches.Lock()
	defer searches.Unlock()
	if searches.began.After(since) {
		return searches.found[device]
	}
	time.Sleep(time.Until(searches.next))
	searches.began = time.Now()
	searches.found = search()
	pause := time.Duration(pauseOtherwise)
	if len(searches.found[device]) > 0 {
		pause = pauseIfWatched
	}
	searches.next = time.Now().Add(min(maxPause, pause*time.Since(searches.began)))
	return searches.found[device]
}

// search skips whatever it cannot read, since processes and descriptors come and go.
func search() map[Device]Watched {
	found := map[Device]Watched{}
	for _, pid := range namesIn("/proc") {
		if pid[0] < '0' || pid[0] > '9' {
			continue
		}
		for _, fd := range namesIn(filepath.Join("/proc", pid, "fd")) {
			kind, _ := os.Readlink(filepath.Join("/proc", pid, "fd", fd))
			if kind == "anon_inode:inotify" || kind == "anon_inode:[fanotify]" {
				marks, _ := os.ReadFile(filepath.Join("/proc", pid, "fdinfo", fd))
				addMarks(found, string(marks))
			}
		}
	}
	return found
}

func namesIn(dir string) []string {
	d, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer d.Close()
	names, _ := d.Readdirnames(0)
	return names
}

// addMarks reads lines such as "inotify wd:1 ino:2a sdev:39 mask:fc6 ... f_handle:000000002a00000010d4e3c5".
func addMarks(found map[Device]Watched, marks string) {
	const minorBits, generationAt = 20, 8
	for line := range strings.Lines(marks) {
		ino, errIno := strconv.ParseUint(field(line, "ino"), 16, 64)
		number, errDevice := strconv.ParseUint(field(line, "sdev"), 16, 32)
		if errIno != nil || errDevice != nil || number>>minorBits != 0 { // A FUSE mount has the major number zero.
			continue
		}
		device := Device{Minor: int(number)}
		if found[device] == nil {
			found[device] = Watched{}
		}
		found[device][ino] = 0
		if handle, _ := hex.DecodeString(field(line, "f_handle")); len(handle) >= generationAt+4 {
			found[device][ino] = binary.NativeEndian.Uint32(handle[generationAt:])
		}
	}
}

func field(line, name string) string {
	_, rest, _ := strings.Cut(line, " "+name+":")
	value, _, _ := strings.Cut(rest, " ")
	return strings.TrimSpace(value)
}
