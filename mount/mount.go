// Package mount mounts a server's disk on this machine, as 'coppice mount --server --foreground' does. It needs FUSE,
// and without root also fusermount3.
//
// The calling process serves the mount. While the server restarts or fails over, calls pause and then go on. If the
// process ends first, the mount fails until it is unmounted or mounted again. A mount that must outlast the program is
// for the host's daemon, which the coppice command starts.
//
// Leave the mount's files to other processes where you can. If this process is killed during a call to its own mount,
// it cannot exit until the mount is removed with 'umount -f'.
package mount

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/host/mountd"
)

// Options describe a mount.
type Options struct {
	// ReadOnly refuses writes, as a checkpoint or a read-only token does.
	ReadOnly bool
	// Exclusive makes the mount the disk's only writer, and Force then cuts off whatever else writes it.
	Exclusive, Force bool
	// Privileged honours setuid bits and device nodes, which only root can ask for.
	Privileged bool
	// NoExec refuses to run programs from the mount.
	NoExec bool
	// Patience is how long calls wait while there is no server, before they fail. The default is a minute.
	Patience time.Duration
	// CacheDir is the folder of the host cache, which keeps what has been read across restarts. If it is empty, that is
	// kept only in memory. CacheSize is the most bytes in the folder; the default is a tenth of its disk, up to 10 GiB.
	CacheDir  string
	CacheSize int64
	Log       *slog.Logger
}

// Mount is a mount that this process serves.
type Mount struct{ served *mountd.Mount }

// New mounts a disk or a checkpoint at dir, which it creates if need be, and returns once the mount is usable. Only
// that wait is bound by ctx. The client must stay usable until the mount is unmounted.
func New(ctx context.Context, c *client.Client, ref, dir string, opts Options) (*Mount, error) {
	served, err := mountd.Serve(ctx, c, mountd.Spec{
		Ref: ref, Dir: dir, ReadOnly: opts.ReadOnly, Exclusive: opts.Exclusive, Force: opts.Force,
		Privileged: opts.Privileged, Patience: opts.Patience, CacheDir: opts.CacheDir, CacheSize: opts.CacheSize,
		NoExec: opts.NoExec,
	}, cmp.Or(opts.Log, slog.New(slog.DiscardHandler)))
	if err != nil {
		return nil, err
	}
	return &Mount{served}, nil
}

// Dir returns the absolute path at which the mount was made, with no symbolic links in it.
func (m *Mount) Dir() string { return m.served.Record().Dir }

// ReadOnly reports whether the mount refuses writes, for whatever reason.
func (m *Mount) ReadOnly() bool { return m.served.Record().Unwritable }

// Err returns why every call to the mount fails, or nil if it has neither failed nor been unmounted.
func (m *Mount) Err() error { return m.served.Err() }

// Done is closed once the mount is gone, whoever unmounted it.
func (m *Mount) Done() <-chan struct{} { return m.served.Done() }

// Unmount removes the mount, and returns nil only if everything written to it is durable. It fails with vfs.ErrBusy
// while a process or another mount is using it, unless forced; they then get errors.
func (m *Mount) Unmount(force bool) error { return m.served.Unmount(force) }
