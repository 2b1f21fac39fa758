package volume

import (
	"context"
	"slices"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/lockorder"
	"github.com/coppicefs/coppice/engine/internal/locks"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// ImageIno is the inode of the one file that a block disk holds.
const ImageIno = filesys.ImageIno

// ErrRemoved is the error for a use of a volume that has left the catalog.
var ErrRemoved = errs.New(errs.ErrStale, "the disk or checkpoint was removed")

// Leases is what a volume needs of its table of leases.
type Leases interface {
	// NoteEdit is told of each edit that is applied, under the volume's lock and the barrier.
	NoteEdit(*record.Edit)
	// AwaitReplays returns once the clients that were writing before a restart have replayed their changes, or are
	// late. The caller holds no lock.
	AwaitReplays(ctx context.Context) error
	// Drain returns once the volume has every change that a client with a delegation has answered. The caller holds no
	// lock.
	Drain(ctx context.Context) error
	// RecallForWriter ends any delegation, and lets none begin until a while after release is called. The caller holds
	// no lock.
	RecallForWriter(ctx context.Context) (release func(), err error)
}

// Volume is a tree and its users. It is a disk, a checkpoint, a link's history, or a nameless copy of one of those.
type Volume struct {
	group  *Group
	tenant *auth.Tenant
	leases Leases

	info        atomic.Pointer[record.Entry] // The record is replaced, and never changed.
	link        atomic.Pointer[Link]         // set if the volume shows a linked bucket
	try         atomic.Pointer[Try]          // set while a try is running
	removed     atomic.Bool                  // set under the exclusive barrier
	edited      atomic.Bool                  // set if a disk may differ from its parent checkpoint
	holds       atomic.Int32                 // calls and open files that keep a checkpoint from being purged for room
	contentTime atomic.Int64                 // for a block disk, a time that changes whenever its content does
	lastWrite   atomic.Int64                 // the end in the journal of the volume's last change
	lastNote    atomic.Int64                 // the end in the journal of the last change to its resume record

	// sessions is replaced under the exclusive barrier, and never changed.
	sessions []*Session

	// writerMu is held from before a change waits for the previous writer's sync until the change has been made.
	writerMu   lockorder.LongMutex[lockorder.Writer]
	lastWriter Remote // nil for the writers in this process

	mu       lockorder.RWMutex[lockorder.Volume]
	tree     tree.Tree
	deferred [][]byte // batches of edits that the tree still lacks
	totals   filesys.Totals
	resume   *record.Resume
	open     map[vfs.Ino][]*File
	unlinked map[vfs.Ino]*Session // nameless inodes that a session's cache may still ask about
	// reconnecting holds the sessions whose clients have yet to say which files they have open.
	reconnecting map[*Session]struct{}

	locks  locks.Table
	slots  slotTable
	defrag defragState
}

// New returns a volume with an empty tree. NewLeases returns the volume's table of leases.
func (g *Group) New(info *record.Entry, tenant *auth.Tenant, newLeases func(*Volume) Leases) *Volume {
	v := &Volume{
		group: g, tenant: tenant, tree: g.trees.Open(tree.Ref{}), writerMu: lockorder.NewLongMutex[lockorder.Writer](),
	}
	v.leases = newLeases(v)
	v.info.Store(info)
	v.touchContent()
	return v
}

// Lock locks the volume for writing. The package's comment says what that allows.
func (v *Volume) Lock() { v.mu.Lock() }

// Unlock undoes Lock.
func (v *Volume) Unlock() { v.mu.Unlock() }

// RLock locks the volume for reading.
func (v *Volume) RLock() { v.mu.RLock() }

// RUnlock undoes RLock.
func (v *Volume) RUnlock() { v.mu.RUnlock() }

// Info returns the volume's catalog record, which must not be changed.
func (v *Volume) Info() *record.Entry { return v.info.Load() }

// CopyInfo returns a copy of that record, to change and to put in an op.
func (v *Volume) CopyInfo() *record.Entry { return proto.CloneOf(v.Info()) }

// SetInfo replaces the record.
func (v *Volume) SetInfo(info *record.Entry) { v.info.Store(info) }

// ID returns the id of the volume's catalog entry.
func (v *Volume) ID() uint64 { return v.Info().GetId() }

// Name returns the volume's name, which for a checkpoint lacks its disk's. It is empty for a nameless volume.
func (v *Volume) Name() string { return v.Info().GetName() }

// Tenant returns the tenant that the volume belongs to.
func (v *Volume) Tenant() *auth.Tenant { return v.tenant }

// IsBlock reports whether the volume is a block disk, or a checkpoint of one.
func (v *Volume) IsBlock() bool { return v.Info().GetKind() == record.Kind_KIND_BLOCK }

// IsCheckpoint reports whether the volume is a checkpoint.
func (v *Volume) IsCheckpoint() bool { return v.Info().GetDisk() != 0 }

// Removed reports whether the volume has left the catalog.
func (v *Volume) Removed() bool { return v.removed.Load() }

// Retire tells whoever still holds the volume that the catalog no longer does. It needs the exclusive barrier.
func (v *Volume) Retire() {
	v.removed.Store(true)
	if try := v.try.Swap(nil); try != nil {
		close(try.over)
	}
}

// Edited reports whether a disk may differ from its parent checkpoint.
func (v *Volume) Edited() bool { return v.edited.Load() }

// SetEdited sets what Edited reports.
func (v *Volume) SetEdited(edited bool) { v.edited.Store(edited) }

// Hold keeps a checkpoint from being purged for room until release is called.
func (v *Volume) Hold() (release func()) {
	v.holds.Add(1)
	return func() { v.holds.Add(-1) }
}

// Held reports whether any Hold is in force.
func (v *Volume) Held() bool { return v.holds.Load() > 0 }

// LastWrite returns the place up to which the journal must be synced, or flushed, to hold the volume's changes.
func (v *Volume) LastWrite() int64 { return v.lastWrite.Load() }

// NoteWrite says that the journal has a change of the volume's which ends at a place.
func (v *Volume) NoteWrite(place int64) { v.lastWrite.Store(max(place, v.lastWrite.Load())) }

// LastRecord is LastWrite, but also covers the records of sessions that have begun and ended.
func (v *Volume) LastRecord() int64 { return max(v.lastWrite.Load(), v.lastNote.Load()) }

// InBucket reports whether the tenant has a bucket, and that has every write to the volume.
func (v *Volume) InBucket() bool {
	return v.tenant.HasBucket() && v.LastWrite() <= v.tenant.FlushedTo()
}

// AwaitReplays is for a call that must not overtake a client's replay after a restart. The caller holds no lock.
func (v *Volume) AwaitReplays(ctx context.Context) error { return v.leases.AwaitReplays(ctx) }

// touchContent moves the time that stands for a block disk's content. A checkpoint's content is as old as the
// checkpoint.
func (v *Volume) touchContent() {
	switch {
	case !v.IsBlock():
	case v.IsCheckpoint():
		v.contentTime.Store(v.Info().GetCreatedUnixNano())
	default:
		v.contentTime.Store(max(v.contentTime.Load()+1, v.group.Now().UnixNano()))
	}
}

// The rest of these read or change the tree, and need the locks that the package's comment names.

// Totals returns the counts that are kept beside the tree.
func (v *Volume) Totals() filesys.Totals { return v.totals }

// Used returns the bytes of data that the tree maps.
func (v *Volume) Used() int64 { return v.tree.Mapped() }

// View reads the tree. Unless it may wait for the bucket, a node that is only there fails with tree.Cold.
func (v *Volume) View(wait bool) filesys.View {
	if wait {
		return filesys.View{Tree: v.tree.Waiting()}
	}
	return filesys.View{Tree: &v.tree}
}

// FreezeTree returns the tree as it is now. Later edits copy the nodes that they change. It counts as a change.
func (v *Volume) FreezeTree() tree.Ref { return v.tree.Freeze() }

// CopyFrom gives the volume another's tree, as a checkpoint, a branch or a rollback does. It counts as a change of
// both.
func (v *Volume) CopyFrom(source *Volume) {
	was := v.totals
	v.tree, v.totals, v.deferred = v.group.trees.Open(source.tree.Freeze()), source.totals, slices.Clip(source.deferred)
	// A rollback must not hand out an inode number again, or make a block disk look as if it had never been written.
	v.totals.NextIno = max(was.NextIno, v.totals.NextIno)
	v.totals.Written = was.Written || v.totals.Written
	v.touchContent()
	v.MarkUnswept()
	v.defrag.inherit(v.Used())
	source.defrag.shares.Add(1)
	if v.Info().GetDisk() == source.ID() {
		source.edited.Store(false)
	} else {
		v.edited.Store(v.Info().GetParent() != source.ID())
	}
}

// KeepContentTime makes a nameless copy show the same modification time as its source.
func (v *Volume) KeepContentTime(source *Volume) { v.contentTime.Store(source.contentTime.Load()) }

// Succeed gives a new volume all that is stored of an old one, but none of its sessions, leases or running try.
func (v *Volume) Succeed(old *Volume) {
	v.tree, v.totals, v.deferred = v.group.trees.Open(old.tree.Freeze()), old.totals, old.deferred
	v.resume = proto.CloneOf(old.resume)
	v.KeepContentTime(old)
	v.lastWrite.Store(old.lastWrite.Load())
	v.lastNote.Store(old.lastNote.Load())
	v.edited.Store(old.edited.Load())
	v.defrag.inherit(v.Used())
	v.MarkUnswept()
}

// Save returns the volume's state and its tree, for a commit. It needs the exclusive barrier.
func (v *Volume) Save() (*record.State, tree.Ref) {
	state := &record.State{
		Version: record.Version, Entry: v.Info(), Totals: EncodeTotals(v.totals), Deferred: slices.Clip(v.deferred),
		Resume: proto.CloneOf(v.resume), Edited: v.Edited(),
	}
	return state, v.tree.Freeze()
}

// Load gives the volume the state that a commit saved. It is called before anyone else can reach the volume.
func (v *Volume) Load(state *record.State) {
	v.tree, v.deferred = v.group.trees.Open(StoredRoot(state)), state.GetDeferred()
	v.totals, v.resume = DecodeTotals(state.GetTotals()), state.GetResume()
	v.edited.Store(state.GetEdited())
	v.defrag.inherit(v.Used())
}

// StoredRoot returns the tree of a state that a commit saved.
func StoredRoot(state *record.State) tree.Ref {
	return tree.StoredRef(state.GetRoot().Journal(), state.GetMapped())
}

// EncodeTotals returns a tree's counts as an op or a commit stores them.
func EncodeTotals(t filesys.Totals) *record.Totals {
	return &record.Totals{
		NextInode: uint64(t.NextIno), Inodes: t.Inodes, Orphans: t.Orphans, Visited: t.Imported, Written: t.Written,
	}
}

// DecodeTotals undoes EncodeTotals.
func DecodeTotals(t *record.Totals) filesys.Totals {
	return filesys.Totals{
		NextIno: vfs.Ino(t.GetNextInode()), Inodes: t.GetInodes(), Orphans: t.GetOrphans(),
		Imported: t.GetVisited(), Written: t.GetWritten(),
	}
}
