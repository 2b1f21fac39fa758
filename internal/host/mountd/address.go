package mountd

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/supervise"
	"github.com/coppicefs/coppice/internal/socket"
)

// A user's processes on one host share a daemon. A container or a chroot counts as a host of its own, since a daemon
// outside it would see other directories and another network. So does a try, which must be able to kill all that it has
// started. The daemon's socket is named for those circumstances.

// address is the path of a daemon's socket.
type address string

func findAddress() (address, error) {
	stateDir, err := makeStateDir()
	if err != nil {
		return "", err
	}
	var granted [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &granted[0]) // It cannot fail.
	facts := fmt.Sprint(inheritedEnv(), os.Getegid(), granted[0].Effective&(1<<unix.CAP_SYS_ADMIN))
	for _, name := range []string{"root", "ns/mnt", "ns/net", "ns/pid", "ns/user"} {
		var s unix.Stat_t
		_ = unix.Stat("/proc/self/"+name, &s) // What the kernel lacks is the same for every process.
		facts += fmt.Sprint(" ", s.Dev, s.Ino)
	}
	return address(filepath.Join(stateDir, "daemons", fmt.Sprintf("%.12x", sha256.Sum256([]byte(facts))))), nil
}

// inheritedEnv returns the variables that a daemon needs: those that say which certificates to trust, the keys of
// the tries that it is part of, and those by which a try finds the processes to end.
func inheritedEnv() []string {
	return slices.DeleteFunc(slices.Sorted(slices.Values(os.Environ())), func(v string) bool {
		ofTry := strings.HasPrefix(v, "COPPICE_TRY=") || strings.HasPrefix(v, supervise.MarkPrefix)
		return !ofTry && !strings.HasPrefix(v, "SSL_CERT_")
	})
}

func (a address) dir() string  { return filepath.Dir(string(a)) }
func (a address) name() string { return filepath.Base(string(a)) }
func (a address) log() string  { return filepath.Join(filepath.Dir(a.dir()), "daemon.log") }

// lock keeps any other daemon of this user from starting or exiting, until the caller closes the file.
func (a address) lock() (*os.File, error) {
	if err := os.MkdirAll(a.dir(), 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(a.dir())
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// claim makes the socket, at which callers can queue while a daemon starts. It returns nil if a daemon has it already.
func (a address) claim(ctx context.Context) (*os.File, error) {
	lock, err := a.lock()
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if conn, err := socket.Dial(ctx, a.dir(), a.name()); err == nil {
		return nil, conn.Close()
	}
	return socket.ListenForChild(ctx, a.dir(), a.name())
}

func (a address) remove() {
	if lock, err := a.lock(); err == nil {
		defer lock.Close()
	}
	_ = os.Remove(string(a)) // The next daemon replaces a socket that is left.
}
