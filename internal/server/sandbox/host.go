// Package sandbox runs microVMs on block disks, and keeps their memory in disks too. It serves the API's
// SandboxService, and is itself only a client of the rest. It needs root, on x86-64.
//
// A sandbox is three things: a root disk of its name; a machine disk, with its kernel and its stored memory; and a
// record, which only the operator can write. Writing the record is the one step that changes its state.
//
// What must hold:
//   - A record names a snapshot only once both of its checkpoints are durable, and says "running"
//     before the guest runs.
//   - Memory is restored only onto the very root disk that it was captured with.
//   - The root disk's attachment is exclusive, so no two hosts run one sandbox.
//   - What a caller may do is what the server lets its own token do to the root disk. To give a sandbox a workspace,
//     as a fork does too, its token must also cover that.
//
// Lock order: a sandbox's lock, those of its new forks, then Host.mu.
package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"connectrpc.com/connect"
	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/egress"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/vmm"
)

// Options describe a host.
type Options struct {
	// Server must give an administrator's access.
	Server client.Options
	// Dir is a directory for the host alone, which is created when it is needed. It holds secrets, the proxy's key, and
	// the folders of running VMs.
	Dir string
	// Node is the name of this host's node in a cluster.
	Node string
	// These name programs. The defaults are qemu-system-x86_64 and firecracker, from PATH, and the jailer that is
	// beside Firecracker or on PATH. The Jailer "none" runs Firecracker without one.
	QEMU, Firecracker, Jailer string
	// VMMAsRoot lets two kinds of VMM run as root: Firecracker with no jailer, and QEMU for a sandbox with devices.
	// Without it, each VMM runs as a user of its own.
	VMMAsRoot bool
	// Memory limits the total memory of running sandboxes, in bytes. The default is three quarters of the machine's.
	Memory int64
	// Runtime, and the files Kernel and Initrd, are the defaults for a new sandbox. Each may be empty.
	Runtime, Kernel, Initrd string
	Log                     *slog.Logger
}

// maxParallel is how many sandboxes one request starts or pauses together.
const maxParallel = 4

// key names a sandbox.
type key struct{ tenant, name string }

// Host runs the sandboxes of one server. It is safe for concurrent use.
type Host struct {
	opts        Options
	runID       string // random, to tell this run of the host from earlier ones
	runtimes    map[string]vmm.Runtime
	records     *records
	admissions  admissions
	closing     context.Context
	close       context.CancelCauseFunc
	lockHolders sync.WaitGroup // counts the sandbox locks that are held

	memoryFiles                     memoryFiles
	mappingWarning, cpuLimitWarning sync.Once

	movingTenants sync.Map // has the hold on each tenant that is about to move

	authorityMu sync.Mutex
	authority   *egress.Authority // nil until a sandbox needs it

	mu       sync.Mutex
	locks    map[key]chan struct{} // each channel is closed when its lock is released
	running  map[key]*session
	reserved int64
	clients  map[string]*client.Client // clients with the operator's rights, by tenant
}

// Open returns a host, after cleaning up after any earlier host in the same folder, which must have ended. The server
// need not be up yet.
func Open(opts Options) (*Host, error) {
	var machine unix.Sysinfo_t
	if err := unix.Sysinfo(&machine); err != nil {
		return nil, err
	}
	opts.Memory = cmp.Or(opts.Memory, int64(machine.Totalram)*int64(machine.Unit)/4*3)
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	h := &Host{
		opts:    opts,
		runID:   rand.Text(),
		locks:   map[key]chan struct{}{},
		running: map[key]*session{},
		clients: map[string]*client.Client{},
		runtimes: map[string]vmm.Runtime{
			"qemu": vmm.QEMU{Program: cmp.Or(opts.QEMU, "qemu-system-x86_64"), DevicesAsRoot: opts.VMMAsRoot},
			"firecracker": vmm.Firecracker{
				Program: cmp.Or(opts.Firecracker, "firecracker"), Jailer: opts.Jailer, AsRoot: opts.VMMAsRoot,
			},
		},
	}
	h.admissions.sessions = map[*session]*coppicev1.SandboxSettings{}
	h.closing, h.close = context.WithCancelCause(context.Background())
	own, ownErr := h.operator(recordsTenant)
	top, topErr := h.operator(engine.DefaultTenant)
	if err := cmp.Or(ownErr, topErr); err != nil {
		return nil, err
	}
	h.records = &records{Client: own, defaultTenant: top}
	leftovers, _ := os.ReadDir(h.vmFolders()) // The folder exists only once a VM has run.
	for _, folder := range leftovers {
		vmm.KillLeftover(filepath.Join(h.vmFolders(), folder.Name()))
	}
	return h, os.RemoveAll(h.vmFolders())
}

func (h *Host) vmFolders() string { return filepath.Join(h.opts.Dir, "running") }

// Close pauses every running sandbox, or stops one that cannot be paused. The server must still be up.
func (h *Host) Close() {
	h.mu.Lock()
	h.close(failure(connect.CodeUnavailable, "the server is stopping its sandboxes"))
	h.mu.Unlock()
	h.lockHolders.Wait()
	var pauses errgroup.Group
	pauses.SetLimit(maxParallel)
	for _, s := range slices.Collect(maps.Values(h.running)) {
		pauses.Go(func() error {
			const why = "its host was stopped"
			if s.endIfDead() {
				return nil
			}
			if err := s.pause(why); err != nil {
				s.log.Error(
					"cannot pause the sandbox, so it is being stopped, and its processes are lost", "error", err)
				s.logFailure(s.stop(why + ", and could not store its memory"))
			}
			return nil
		})
	}
	_ = pauses.Wait() // Each failure has been logged.
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.clients {
		c.Close()
	}
}

// lock gives the caller the sole right to change a sandbox on this host.
func (h *Host) lock(ctx context.Context, k key) (unlock func(), err error) {
	for {
		h.mu.Lock()
		held, busy := h.locks[k]
		err = context.Cause(h.closing)
		if err == nil && !busy {
			held = make(chan struct{})
			h.locks[k] = held
			h.lockHolders.Add(1)
		}
		h.mu.Unlock()
		if err != nil {
			return nil, err
		}
		if !busy {
			return sync.OnceFunc(func() {
				h.mu.Lock()
				defer h.mu.Unlock()
				delete(h.locks, k)
				close(held)
				h.lockHolders.Done()
			}), nil
		}
		select {
		case <-held:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (h *Host) session(k key) *session {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.running[k]
}

// reserve takes memory from the host's allowance, or with a negative number gives it back.
func (h *Host) reserve(bytes int64) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if free := h.opts.Memory - h.reserved; bytes > free {
		return failure(connect.CodeResourceExhausted,
			"that needs %s of memory, and the host has %s left for sandboxes; pause or stop some",
			humanize.IBytes(uint64(bytes)), humanize.IBytes(uint64(free)))
	}
	h.reserved += bytes
	return nil
}

// operator returns a client that may do anything in a tenant.
func (h *Host) operator(tenant string) (c *client.Client, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	c = h.clients[tenant]
	if c == nil {
		opts := h.opts.Server
		opts.Tenant = tenant
		c, err = client.New(opts)
		if err == nil {
			h.clients[tenant] = c
		}
	}
	return c, err
}
