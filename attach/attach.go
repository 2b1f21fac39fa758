// Package attach makes a block disk a device of this machine's kernel, and can mount the ext4 on it. It needs root.
//
// The calling process serves the device: through the kernel's NBD client, or where there is none through a loop device
// over FUSE. It keeps the writes that are not yet durable, so while the server restarts or fails over, I/O pauses and
// then goes on. If that cannot be done the device fails for good, and no flush succeeds over a lost write.
//
// A process that serves a device must not wait on it: if it were killed meanwhile, the waiting thread would keep its
// descriptors open, and so wait for ever. Whatever may wait is therefore left to the usual programs, such as mount(8).
//
// Lock order: Attachment.sizeMu, Attachment.deviceMu, then any of the package's global locks.
package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/host/localrpc"
	"github.com/coppicefs/coppice/internal/host/mountpoint"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/machine"
	"github.com/coppicefs/coppice/vfs"
)

// DefaultPatience is how long a request may wait, unless Options say otherwise.
const DefaultPatience = 5 * time.Minute

const sectorSize = 512

// Options describe an attachment.
type Options struct {
	// ReadOnly refuses writes, as a checkpoint or a read-only token does. Otherwise the attachment is the disk's one
	// writer.
	ReadOnly bool
	// Force cuts off whatever else writes the disk.
	Force bool
	// Dir, if set, is where the disk's ext4 is mounted. A disk that has never been written is formatted first.
	Dir string
	// Privileged has that mount honour setuid bits and device nodes.
	Privileged bool
	// NoExec refuses to run programs from that mount.
	NoExec bool
	// Patience is how long a request may wait, for a server or its bucket. The device then fails.
	Patience time.Duration
	// CacheDir is the folder of the host cache, which keeps what has been read across restarts. If it is empty, that is
	// kept only in memory. CacheSize is the most bytes in the folder; the default is a tenth of its disk, up to 10 GiB.
	CacheDir  string
	CacheSize int64
	Log       *slog.Logger `json:"-"`
}

// Info describes an attachment.
type Info struct {
	Ref string `json:"ref"`
	// Device is a path, such as /dev/nbd0.
	Device string `json:"device"`
	// Driver is "nbd" or "loop".
	Driver   string `json:"driver"`
	Dir      string `json:"dir,omitempty"`
	ReadOnly bool   `json:"read_only"`
	// PID identifies the process that serves the device.
	PID int `json:"pid"`
	// Error is why the device has failed, if it has.
	Error string `json:"error,omitempty"`
}

// IsMounted reports whether the attachment's ext4 is mounted anywhere that this process can see.
func (i Info) IsMounted() bool {
	hasMount := func(part device) bool { return len(part.mounts()) > 0 }
	return slices.ContainsFunc(device(filepath.Base(i.Device)).withPartitions(), hasMount)
}

// Attachment is a device that this process serves.
type Attachment struct {
	info    Info
	opts    Options
	folder  *folder
	session *remote.Device

	image         atomic.Uint64             // the inode of the disk's image
	fuseCache     atomic.Pointer[vfs.Cache] // set for a loop device
	sizeMu        sync.Mutex                // held from asking for the disk's size until the answer has been used
	size, resized atomic.Int64              // the size that the device should have, and the last that it was given

	deviceMu sync.Mutex // held while anything is being done to the device, and through a pause
	driver   driver
	device   device
	ext4     device // the device or a partition, if Options.Dir was mounted
	outcome  error
	done     chan struct{}

	answered chan struct{} // closed after done, once other processes have had their answers
}

// driver is one of the kernel's ways to have a process serve a device: NBD, or a loop device over FUSE.
type driver interface {
	// resize may leave the device as it was, and is then called again.
	resize(size int64) error
	// release ends the device's service. Anything that still has it open gets errors.
	release(inUse bool) error

	// suspend returns once no request is in progress, and takes no more until resume or handOver is called.
	suspend(ctx context.Context) error
	// export describes a suspended driver, and returns copies of its descriptors.
	export(*handoverState) ([]*os.File, error)
	resume()
	handOver()
}

// Attach returns once the device is usable. Only that wait is bound by ctx. The client must stay usable until it is
// detached.
func Attach(ctx context.Context, c *client.Client, ref string, opts Options) (_ *Attachment, err error) {
	parsed, err := vfs.ParseRef(ref)
	if err != nil {
		return nil, err
	}
	if err := kernel.CheckAttach(); err != nil {
		return nil, err
	}
	if err := opts.complete(parsed); err != nil {
		return nil, err
	}
	reclaim(ctx, c, opts.Dir)
	if opts.Dir != "" { // This comes first, since opening a session by force cuts other writers off.
		displace(ctx, c, opts.Dir)
		if err := mountpoint.Check(opts.Dir); err != nil {
			return nil, err
		}
	}
	a := &Attachment{info: Info{Ref: parsed.String(), Dir: opts.Dir, PID: os.Getpid()}, opts: opts}
	a.done, a.answered = make(chan struct{}), make(chan struct{})
	if a.folder, err = makeFolder(a.info); err != nil {
		return nil, err
	}
	a.deviceMu.Lock()
	defer a.deviceMu.Unlock()
	if err := a.openSession(ctx, c, parsed); err != nil {
		a.folder.remove()
		return nil, err
	}
	if err := a.makeDevice(ctx); err != nil {
		if cause := a.session.Err(); cause != nil { // The program that failed saw only EIO.
			err = fmt.Errorf("%w (%w)", err, cause)
		}
		_ = a.tearDown(false) // The first error is the one to report.
		return nil, err
	}
	a.serve()
	return a, nil
}

// serve starts what runs beside a usable device.
func (a *Attachment) serve() {
	if !a.info.ReadOnly {
		go a.session.ServePauses(a.pause)
	}
	a.serveControl()
	go a.watch()
}

func (o *Options) complete(ref vfs.Ref) (err error) {
	o.Patience, o.Log = cmp.Or(o.Patience, DefaultPatience), cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	if o.Patience < 0 {
		return errs.New(vfs.ErrInvalid, "the patience must not be negative")
	}
	if o.Force && (o.ReadOnly || ref.Checkpoint != "") {
		return errs.New(vfs.ErrInvalid, "force takes a disk from its writer, so it cannot go with read-only")
	}
	if o.Dir != "" {
		o.Dir, err = mountpoint.Canonical(o.Dir)
	}
	return err
}

func (a *Attachment) sessionOptions(c *client.Client, ref vfs.Ref) remote.Options {
	host, _ := os.Hostname() // The name only helps people to find the attachment.
	holder := fmt.Sprintf("%s on %s", a.folder.label(), host)
	if a.opts.Dir != "" {
		holder = fmt.Sprintf("the ext4 mount at %s:%s", host, a.opts.Dir)
	}
	return remote.Options{
		Ref: ref, Lease: a.folder.lease, ReadOnly: a.opts.ReadOnly, Force: a.opts.Force, Holder: holder,
		Machine: machine.Mount(a.folder.path), Patience: a.opts.Patience, Log: a.opts.Log,
		Server: c.Server(), CacheDir: a.opts.CacheDir, CacheSize: a.opts.CacheSize,
	}
}

func (a *Attachment) openSession(ctx context.Context, c *client.Client, ref vfs.Ref) (err error) {
	a.session, err = remote.OpenDevice(ctx, c.DialMount, a.sessionOptions(c, ref), (*sizeWatcher)(a))
	if errors.Is(err, vfs.ErrBusy) {
		return withLocalWriter(err)
	}
	return err
}

// withLocalWriter adds the device's path to the error if the disk's writer is an attachment on this machine. The
// server does not know the path.
func withLocalWriter(busy error) error {
	for _, f := range folders() {
		if info, err := f.read(); err == nil && info.Device != "" && strings.Contains(busy.Error(), f.label()) {
			return fmt.Errorf("%w (it is %s here)", busy, info.Device)
		}
	}
	return busy
}

func (a *Attachment) makeDevice(ctx context.Context) error {
	a.info.ReadOnly = a.session.ReadOnly()
	image, err := a.session.Lookup(vfs.Root, vfs.ImageName)
	if err != nil {
		return err
	}
	if image.Size%sectorSize != 0 {
		return errs.New(vfs.ErrInvalid, "%s has %d bytes, and a device has whole sectors of %d; resize it to %d",
			a.info.Ref, image.Size, sectorSize, (image.Size/sectorSize+1)*sectorSize)
	}
	a.size.Store(image.Size)
	a.resized.Store(image.Size)
	a.image.Store(uint64(image.Ino))
	if kernel.HasNBD() {
		err = a.connectNBD(image)
	} else {
		err = a.connectLoop()
	}
	if err != nil {
		return err
	}
	a.info.Device, a.info.Driver = a.device.path(), a.device.driver()
	if err := a.device.prepare(); err != nil {
		return err
	}
	if err := a.folder.write(a.info); err != nil {
		return err
	}
	if err := a.findPartitions(); err != nil {
		return err
	}
	if a.opts.Dir != "" {
		if err := a.mountExt4(); err != nil {
			return err
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	a.folder.listener, err = localrpc.Listen(ctx, a.folder.path, controlSocket)
	return err
}

// findPartitions adds the device's partitions, in case the kernel was built to read no partition tables.
func (a *Attachment) findPartitions() error {
	var first [sectorSize]byte
	if len(a.device.partitions()) > 0 {
		return nil
	}
	if err := a.read(first[:], 0); err != nil {
		return err
	}
	if string(first[sectorSize-2:]) == "\x55\xaa" { // A GPT starts with an MBR too.
		_, _ = run("partx", "--add", a.device.path()) // This fails for a boot sector with no table.
	}
	return nil
}

// read reads the disk through the session, and not through the kernel's device.
func (a *Attachment) read(p []byte, offset int64) error {
	image, err := a.session.Open(vfs.Ino(a.image.Load()), false)
	if err != nil {
		return err
	}
	_, err = image.ReadAt(p, offset)
	return cmp.Or(err, image.Close())
}

// Info describes the attachment as it is now.
func (a *Attachment) Info() Info {
	info := a.info
	if err := a.session.Err(); err != nil {
		info.Error = err.Error()
	}
	return info
}

// Done is closed once the disk is detached, whoever detached it, or has been handed to another process.
func (a *Attachment) Done() <-chan struct{} { return a.answered }

// WaitingForRoom returns why a write is waiting, if the quota or the journal has no room for it, and otherwise nil.
func (a *Attachment) WaitingForRoom() error { return a.session.WaitingForRoom() }
