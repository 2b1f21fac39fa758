package push

import (
	"bytes"
	"context"
	"fmt"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/filesys"
	"github.com/coppicefs/coppice/internal/disk/fskey"
	"github.com/coppicefs/coppice/internal/disk/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// maxEditsWeight bounds the memory that one frame of edits can take. An honest frame is under editsFrameBytes until its
// last item, whose data is one record of the journal.
const maxEditsWeight = 8 << 20

// receiveTrees stores trees until the stream has some other frame, which it returns.
func (s *stock) receiveTrees(ctx context.Context) (*Frame, error) {
	for {
		f, err := s.in.read()
		if err != nil || f.GetBegin() == nil {
			return f, err
		}
		t := &treeReceiver{stock: s, begin: f.GetBegin(), identity: catalog.ParseIdentity(f.GetBegin().GetIdentity())}
		if err := t.receive(ctx); err != nil {
			return nil, err
		}
	}
}

// treeReceiver builds one tree in a staged entry.
type treeReceiver struct {
	*stock
	begin    *Begin
	identity catalog.Identity
	base     *heldTree // nil for the empty tree
	staged   *heldTree
	lastKey  []byte
}

func (t *treeReceiver) receive(ctx context.Context) error {
	if err := t.start(ctx); err != nil {
		return err
	}
	for {
		f, err := t.in.read()
		switch {
		case err != nil:
			return err
		case f.GetEnd():
			return t.finish(ctx)
		case f.GetEdits() == nil:
			return malformed("a tree has no end")
		}
		if err := t.apply(f.GetEdits()); err != nil {
			return err
		}
	}
}

func (t *treeReceiver) start(ctx context.Context) (err error) {
	if t.trusted {
		t.begin.Kind, t.begin.Size = record.Kind_KIND_FILES, 0 // A staged entry of a link's kind would be a link.
	}
	t.base, t.staged = t.trees[catalog.ParseIdentity(t.begin.GetBase())], t.partials[t.identity]
	if err := t.checkBegin(); err != nil {
		return err
	}
	if t.begin.GetResumes() {
		t.lastKey, err = t.lastKeyOf(t.staged)
		return err
	}
	if err := t.change(ctx, journal.UserData, t.stage); err != nil {
		return err
	}
	t.partials[t.identity] = t.staged
	_, err = t.staged.freeze()
	return err
}

func (t *treeReceiver) checkBegin() error {
	b := t.begin
	described := &record.Entry{Kind: b.GetKind(), Size: b.GetSize()}
	switch {
	case t.identity == catalog.Identity{} || t.trees[t.identity] != nil:
		return malformed("a tree has no identity of its own")
	case !described.HoldsFiles():
		return malformed("a tree is of no known kind")
	case t.base == nil && len(b.GetBase()) > 0:
		return malformed("a tree's base is not here")
	case t.base != nil && t.base.Info().GetKind() != b.GetKind() && !t.trusted:
		return malformed("a tree's base is of another kind")
	case !b.GetResumes():
	case t.staged == nil || t.staged.Info().GetKind() != b.GetKind() ||
		!bytes.Equal(t.staged.Info().GetStaging().GetBase(), b.GetBase()):
		return malformed("it resumes a tree that is not here")
	}
	return catalog.CheckSize(described)
}

// stage has the op add the tree's entry, in place of any from an earlier attempt.
func (t *treeReceiver) stage(ch *catalog.Change) (err error) {
	if t.tenant.Removed() || t.trusted && !t.tenant.Arriving() {
		return volume.ErrOvertaken
	}
	var base *catalog.Entry
	if t.base != nil {
		base, err = t.finished(t.begin.GetBase())
		if err != nil {
			return err
		}
	}
	if t.staged != nil {
		ch.Drop(t.staged.ID())
	}
	if t.usesImages {
		ch.AllowSharing(t.tenant)
	}
	info := ch.Stage(t.tenant, t.identity, base)
	info.Kind, info.Staging.Partial, info.Staging.Base = t.begin.GetKind(), true, t.begin.GetBase()
	if !t.trusted {
		info.ExpiresUnixNano = ch.Now + int64(catalog.ResumeWindow)
	}
	ch.After = func() { t.staged = t.hold(t.Catalog.Entry(info.GetId())) }
	return nil
}

func (t *treeReceiver) apply(frame *Edits) (err error) {
	if err := t.checkEdits(frame); err != nil {
		return err
	}
	resolver := pieceResolver{treeReceiver: t, data: frame.GetData(), used: map[*heldTree]bool{}}
	edits := make([]volume.ReceivedEdit, len(frame.GetEdits()))
	for i, edit := range frame.GetEdits() {
		edits[i], err = resolver.resolve(edit)
		if err != nil {
			return err
		}
	}
	if len(resolver.data) > 0 {
		return malformed("it has data that belongs to no item")
	}
	var sources []*volume.Volume
	for source := range resolver.used {
		sources = append(sources, source.Volume)
	}
	t.staged.root, err = t.staged.Receive(t.staged.root, edits, sources)
	return err
}

func (t *treeReceiver) checkEdits(frame *Edits) error {
	if len(frame.GetEdits()) == 0 {
		return malformed("a frame has no edits")
	}
	var weight int64
	for _, edit := range frame.GetEdits() {
		key := edit.GetKey()
		switch {
		case len(key) < fskey.PrefixLen || len(key) > tree.MaxKey || len(edit.GetValue()) > tree.MaxValue:
			return malformed("an item's key or value has an impossible length")
		case bytes.Compare(key, t.lastKey) <= 0:
			return malformed("its items are out of order")
		case edit.GetDeletes() && len(edit.GetPieces()) > 0:
			return malformed("a deletion has data")
		}
		for _, piece := range edit.GetPieces() {
			if piece.GetLength() <= 0 || piece.GetLength() > maxEditsWeight || piece.GetSkip() < 0 {
				return malformed("an item's data has an impossible length")
			}
		}
		t.lastKey, weight = key, weight+edit.weight()
	}
	if weight > maxEditsWeight {
		return malformed("a frame has too many edits")
	}
	return nil
}

// pieceResolver turns the pieces of one frame into addresses and bytes.
type pieceResolver struct {
	*treeReceiver
	data []byte // what is left of the frame's
	used map[*heldTree]bool
}

func (r *pieceResolver) resolve(edit *Edit) (resolved volume.ReceivedEdit, err error) {
	resolved.Key, resolved.Value, resolved.Deletes = edit.GetKey(), edit.GetValue(), edit.GetDeletes()
	if edit.isShared() {
		resolved.Data, err = r.find(edit.GetPieces()[0])
		return resolved, err
	}
	// An item's data is one range, so that of several pieces is stored again.
	for _, piece := range edit.GetPieces() {
		content, err := r.read(piece)
		if err != nil {
			return resolved, err
		}
		if resolved.Bytes != nil {
			content = append(resolved.Bytes, content...)
		}
		resolved.Bytes = content
	}
	return resolved, nil
}

// read returns a piece's bytes, in a slice with no room after them.
func (r *pieceResolver) read(piece *Piece) (content []byte, err error) {
	n := piece.GetLength()
	if len(piece.GetTree()) == 0 {
		if n > int64(len(r.data)) {
			return nil, malformed("an item's data is missing")
		}
		content, r.data = r.data[:n:n], r.data[n:]
		return content, nil
	}
	stored, err := r.find(piece)
	if err != nil {
		return nil, err
	}
	content = make([]byte, n)
	return content, r.Store.Reader(store.WaitForBucket).ReadAt(content, stored.Addr)
}

// find returns the addresses here of a piece that names an item.
func (r *pieceResolver) find(piece *Piece) (address.Range, error) {
	identity := catalog.ParseIdentity(piece.GetTree())
	source := r.trees[identity]
	if identity == r.identity {
		source = r.staged
	}
	if source == nil {
		return address.Range{}, malformed("an item's data is in a tree that is not here")
	}
	r.used[source] = true
	root, err := source.freeze()
	if err != nil {
		return address.Range{}, err
	}
	opened := r.Store.Trees().Open(root)
	item, _, err := opened.Waiting().Get(piece.GetKey())
	switch {
	case source.Removed():
		return address.Range{}, volume.ErrOvertaken
	case err != nil:
		return address.Range{}, err
	case piece.GetSkip() > item.Data.Len-piece.GetLength():
		return address.Range{}, malformed("an item's data is in an item that does not have it")
	}
	return item.Data.Slice(piece.GetSkip(), piece.GetLength()), nil
}

// finish verifies the tree, and lets later ones build on it.
func (t *treeReceiver) finish(ctx context.Context) error {
	if t.staged.root.Mapped() != t.begin.GetMapped() {
		return errs.New(errs.ErrDamaged, "a tree has arrived with %d bytes of data, and should have %d",
			t.staged.root.Mapped(), t.begin.GetMapped())
	}
	if !t.trusted {
		if err := t.audit(ctx); err != nil {
			return err
		}
	}
	err := t.change(ctx, journal.Metadata, func(ch *catalog.Change) error {
		if t.staged.Removed() || !t.staged.FreezeTree().Same(t.staged.root) {
			return volume.ErrOvertaken
		}
		info := t.staged.CopyInfo()
		info.Size, info.Staging = t.begin.GetSize(), &record.Staging{}
		ch.Op.Puts = append(ch.Op.Puts, &record.Put{Entry: info, State: &record.State{Totals: t.begin.GetTotals()}})
		return nil
	})
	if err != nil {
		return err
	}
	t.trees[t.identity] = t.staged
	delete(t.partials, t.identity)
	return nil
}

func (t *treeReceiver) audit(ctx context.Context) (err error) {
	isBlock := t.begin.GetKind() == record.Kind_KIND_BLOCK
	change := filesys.Change{
		Trees: t.Store.Trees(), After: t.staged.root, AfterTotals: volume.DecodeTotals(t.begin.GetTotals()),
		Fixed: isBlock, ImageSize: t.begin.GetSize(), HiddenInode: objectfs.HiddenInode,
	}
	change.Before, err = t.rootOf(t.base)
	if err != nil {
		return err
	}
	if t.base != nil {
		t.base.RLock()
		change.BeforeTotals = t.base.Totals()
		t.base.RUnlock()
	}
	err = filesys.AuditChange(ctx, change)
	switch {
	case err == nil:
		return nil
	case t.staged.Removed() || t.base != nil && t.base.Removed():
		return volume.ErrOvertaken
	}
	return fmt.Errorf("verify what has arrived: %w", err)
}
