package push

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/store"
	"github.com/coppicefs/coppice/internal/disk/address"
	"github.com/coppicefs/coppice/internal/disk/tree"
)

const (
	// A frame of edits is sent once the receiver would store this many bytes for it.
	editsFrameBytes = 1 << 20
	// bytesPerEdit is counted for each edit, besides its key, its value and its data.
	bytesPerEdit = 64
)

// sendTrees sends the wanted candidates that the receiver lacks.
func (s *sender) sendTrees(ctx context.Context, candidates []*candidate, holdings *Holdings) error {
	p, err := s.makePlan(candidates, holdings)
	if err != nil {
		return err
	}
	defer p.release(s.Catalog)
	s.progress.Total += len(p.steps)
	for _, step := range p.steps {
		t := &treeSender{sender: s, step: step, held: p.held, edits: &Edits{}}
		if err := t.send(ctx); err != nil {
			return err
		}
	}
	return nil
}

// treeSender takes one step of a plan.
type treeSender struct {
	*sender
	step
	held *heldData

	// These make the next frame.
	edits  *Edits
	unread []address.Range // the data that goes with the edits
	weight int64
}

func (t *treeSender) send(ctx context.Context) error {
	target, trees := t.target, t.Store.Trees()
	begin := &Begin{
		Identity: target.identity[:], Resumes: len(t.after) > 0, Totals: target.totals, Mapped: target.root.Mapped(),
		Kind: target.subject.GetKind(), Size: target.subject.GetSize(),
	}
	var baseRoot tree.Ref
	if t.base != nil {
		begin.Base, baseRoot = t.base.identity[:], t.base.root
		// What is left of an overwritten extent may come before it, so the base's items are noted first.
		err := trees.DiffItems(baseRoot, target.root, func(old, _ tree.Item) error {
			t.held.addItem(&t.base.identity, old)
			return ctx.Err()
		})
		if err != nil {
			return err
		}
	}
	if err := t.write(&Frame{Begin: begin}); err != nil {
		return err
	}
	if err := trees.DiffItems(baseRoot, target.root, t.add); err != nil {
		return err
	}
	if err := t.flush(); err != nil {
		return err
	}
	t.progress.Sent++
	return t.write(&Frame{End: true})
}

// add is given an item of the base and the target's item with the same key. Either may be zero.
func (t *treeSender) add(old, item tree.Item) error {
	edit := &Edit{Key: item.Key, Value: item.Value}
	if item.Key == nil {
		edit = &Edit{Key: old.Key, Deletes: true}
	}
	if bytes.Compare(edit.GetKey(), t.after) <= 0 {
		t.held.addItem(&t.target.identity, item)
		return nil
	}
	edit.Pieces = t.held.pieces(item.Data)
	if slices.ContainsFunc(edit.GetPieces(), t.isInNextFrame) { // A piece can only name what has been stored.
		if err := t.flush(); err != nil {
			return err
		}
	}
	var skip int64
	for _, piece := range edit.GetPieces() {
		if piece.GetTree() == nil {
			t.unread = append(t.unread, item.Data.Slice(skip, piece.GetLength()))
		}
		skip += piece.GetLength()
	}
	t.held.addItem(&t.target.identity, item)
	t.edits.Edits = append(t.edits.Edits, edit)
	t.weight += edit.weight()
	if t.weight >= editsFrameBytes {
		return t.flush()
	}
	return nil
}

func (t *treeSender) isInNextFrame(piece *Piece) bool {
	return len(t.edits.GetEdits()) > 0 && bytes.Equal(piece.GetTree(), t.target.identity[:]) &&
		bytes.Compare(piece.GetKey(), t.edits.GetEdits()[0].GetKey()) >= 0
}

// isShared reports whether the item's data is part of one other item's, so that the receiver stores none for it.
func (e *Edit) isShared() bool { return len(e.GetPieces()) == 1 && len(e.GetPieces()[0].GetTree()) > 0 }

// weight is about the memory that the edit takes at the receiver.
func (e *Edit) weight() int64 {
	weight := int64(bytesPerEdit + len(e.GetKey()) + len(e.GetValue()))
	if !e.isShared() {
		for _, piece := range e.GetPieces() {
			weight += piece.GetLength()
		}
	}
	return weight
}

func (t *treeSender) flush() error {
	if len(t.edits.GetEdits()) == 0 {
		return nil
	}
	if err := t.readData(); err != nil {
		return err
	}
	err := t.write(&Frame{Edits: t.edits})
	t.edits.Edits, t.edits.Data, t.unread, t.weight = t.edits.Edits[:0], t.edits.Data[:0], t.unread[:0], 0
	return err
}

func (t *treeSender) readData() error {
	if tenant := t.target.tenant; tenant.MayBeCold() {
		inJournal := func(r address.Range) bool { return t.Store.InJournal(r.Addr) }
		tenant.Prefetch(slices.DeleteFunc(slices.Clone(t.unread), inJournal))
	}
	reader, data := t.Store.Reader(store.WaitForBucket), t.edits.GetData()
	for _, r := range t.unread {
		start := len(data)
		data = slices.Grow(data, int(r.Len))[:start+int(r.Len)]
		if err := reader.ReadAt(data[start:], r.Addr); err != nil {
			return fmt.Errorf("read the data to send: %w", err)
		}
	}
	t.edits.Data = data
	return nil
}
