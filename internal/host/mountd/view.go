package mountd

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/procfs"
)

// View describes a mount that one command sees at another path. The mount's own directory is temporary.
type View struct {
	// At is that other path.
	At string
	// Machine, if it is set, is the name by which a try knows the mount.
	Machine string
	// The mount is removed when the process with this id and start time has gone.
	Owner      int
	OwnerStart uint64
}

// NewView returns a view that belongs to this process, and a directory for its mount that does not exist yet.
func NewView(at, machine string) (_ *View, dir string, err error) {
	stateDir, err := makeStateDir()
	if err != nil {
		return nil, "", err
	}
	v := &View{At: at, Machine: machine, Owner: os.Getpid()}
	v.OwnerStart, err = startOf(v.Owner)
	return v, filepath.Join(stateDir, "views", rand.Text()), err
}

var errExited = errors.New("the process has exited")

func startOf(pid int) (uint64, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0, err
	}
	stat, err := process.Stat()
	if err == nil && stat.State == "Z" {
		return 0, errExited
	}
	return stat.Starttime, err
}

// unmountOnceOrphaned removes a view's mount if its owner is killed.
func (m *Mount) unmountOnceOrphaned() {
	const interval = 100 * time.Millisecond
	for v := m.record.View; ; {
		select {
		case <-time.After(interval):
		case <-m.live.Done():
			return
		}
		start, err := startOf(v.Owner)
		if err == nil && start != v.OwnerStart || errors.Is(err, errExited) || errors.Is(err, os.ErrNotExist) {
			break
		}
	}
	if err := m.unmount(true); err != nil && !errors.Is(err, errHandedOver) {
		m.log.Error("the last writes of a command that was killed are not durable", "error", err)
	}
}
