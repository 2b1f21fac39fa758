package push

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/history"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/volume"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// installation builds the op that ends a push: it turns the staged trees into checkpoints, and gives the disk its
// state.
type installation struct {
	*diskReceiver
	ch *catalog.Change

	// These are by the sender's ids: what it says of each checkpoint, and the record that each has here.
	described map[uint64]*record.Entry
	records   map[uint64]*record.Entry
	parents   map[uint64]uint64

	edited map[*catalog.Entry]*record.Entry
	names  map[string]bool // those of the checkpoints that the op adds
	swap   volume.Swap
}

// build is given the disk that is locked for the op, if one is.
func (in *installation) build(finish *Finish, locked *catalog.Entry) error {
	if err := in.survey(); err != nil {
		return err
	}
	if in.disk != nil && in.advances && in.disk != locked {
		return volume.ErrOvertaken
	}
	if err := in.index(finish); err != nil {
		return err
	}
	headTree, err := in.finished(in.head.GetIdentity())
	if err != nil {
		return err
	}
	switch {
	case in.disk == nil:
		err = in.makeDisk(headTree)
	case in.advances:
		err = in.advanceDisk(headTree)
	default:
		err = in.addCheckpoints(in.disk.ID())
	}
	in.dropStaged(in.ch)
	return err
}

func (in *installation) index(finish *Finish) error {
	in.described, in.records = map[uint64]*record.Entry{}, map[uint64]*record.Entry{}
	in.parents, in.names = map[uint64]uint64{}, map[string]bool{}
	for _, info := range finish.GetCheckpoints() {
		in.described[info.GetId()] = info
	}
	if in.described[in.head.GetId()] == nil {
		return malformed("it does not describe the checkpoint that it pushes")
	}
	for _, s := range in.slots {
		in.records[s.GetId()], in.parents[s.GetId()] = s.copy, s.GetParent()
		s.requested = in.described[s.GetId()] != nil // The sender may have lost some since its offer.
	}
	place(in.slots, in.head)
	if in.disk != nil && !in.offer.GetWholeDisk() && in.hasLaterUnoffered() {
		in.advances, in.head.inOrder = false, in.head.inOrder && !in.head.added
	}
	for _, relative := range in.offer.GetRelatives() {
		in.parents[relative.GetId()] = relative.GetParent()
		if e := in.named[catalog.ParseIdentity(relative.GetIdentity())]; e != nil && !e.Removed() {
			in.records[relative.GetId()] = e.Info()
		}
	}
	return nil
}

// hasLaterUnoffered reports whether the disk has received a checkpoint that was made after the head, and that the offer
// lacks. The sender may have removed it, or its token may not cover it.
func (in *installation) hasLaterUnoffered() bool {
	offered := map[uint64]bool{}
	for _, s := range in.slots {
		offered[s.copy.GetId()] = true
	}
	headMade := in.described[in.head.GetId()].GetCreatedUnixNano()
	return slices.ContainsFunc(in.disk.Checkpoints(), func(e *catalog.Entry) bool {
		return !offered[e.ID()] && len(e.Info().GetIdentity()) > 0 && e.Info().GetCreatedUnixNano() > headMade
	})
}

// edit is Change.Edit, but may be called twice for one entry.
func (in *installation) edit(e *catalog.Entry) *record.Entry {
	if in.edited[e] == nil {
		in.edited[e] = in.ch.Edit(e)
	}
	return in.edited[e]
}

func (in *installation) makeDisk(headTree *catalog.Entry) error {
	ch, offered := in.ch, in.offer.GetDisk()
	if err := ch.CheckRoomForDisks(1); err != nil {
		return err
	}
	disk := ch.Add(offered.GetName(), headTree.Info())
	ch.Op.Puts[len(ch.Op.Puts)-1].State = &record.State{Totals: volume.EncodeTotals(headTree.Totals())} // not edited
	disk.Identity, disk.Origin = offered.GetIdentity(), in.records[offered.GetOrigin()].GetId()
	if err := catalog.Relabel(disk, nil, catalog.LabelsOf(offered)); err != nil {
		return err
	}
	if err := in.addCheckpoints(disk.GetId()); err != nil {
		return err
	}
	in.takeHead(disk)
	ch.After = func() { in.Catalog.Welcome(in.Catalog.Entry(disk.GetId())) }
	return nil
}

func (in *installation) advanceDisk(headTree *catalog.Entry) error {
	disk := in.disk
	if head := in.head.copy; head != nil && head.GetId() == disk.Info().GetParent() && !disk.Edited() {
		return in.addCheckpoints(disk.ID())
	}
	saved, err := in.History.SaveBeforePush(in.ch, disk)
	if err != nil {
		return err
	}
	if existing := disk.Checkpoint(saved.GetName()); existing == nil {
		in.names[saved.GetName()] = true
	} else if saved.GetAutomatic() && !in.senderHas(existing) {
		// The sender may have been restored to an older state, and this may be the only copy of the newer one.
		kept := in.edit(existing)
		kept.Automatic, kept.Periodic, kept.ExpiresUnixNano = false, false, 0
	}
	if err := in.addCheckpoints(disk.ID()); err != nil {
		return err
	}
	next := disk.CopyInfo()
	in.swap, err = history.TakePushed(in.ch, disk, headTree, next, in.takeHead(next), saved)
	in.ch.After = in.swap.EndStaleFiles
	return err
}

// takeHead makes a disk's record say that it has the head's state, and returns the head's record.
func (in *installation) takeHead(disk *record.Entry) *record.Entry {
	head := in.records[in.head.GetId()]
	if in.head.copy != nil {
		head = in.edit(in.Catalog.Entry(head.GetId()))
	}
	disk.Parent, disk.Ancestors, disk.Size = head.GetId(), head.GetAncestors(), head.GetSize()
	if disk.GetObjectLock() == nil { // A disk with locks keeps its versions.
		disk.Versioning, disk.VersionedUnixNano = head.GetVersioning(), head.GetVersionedUnixNano()
	}
	history.MovePushBase(in.disk, head, received, in.edit)
	return head
}

func (in *installation) addCheckpoints(disk uint64) error {
	var previous *record.Entry // the last that was added
	for _, s := range in.slots {
		switch {
		case s.added:
			info, err := in.addCheckpoint(disk, s)
			if err != nil {
				return err
			}
			in.records[s.GetId()], previous = info, info
		case s.copy != nil:
			in.updateCopy(s, previous)
		}
	}
	return nil
}

// updateCopy fits a checkpoint that is here to those that have just been added below it, and to the sender's good mark.
func (in *installation) updateCopy(s *slot, previous *record.Entry) {
	e := in.Catalog.Entry(s.copy.GetId())
	if s.idsFreeBefore != s.copy.GetIdsFreeBefore() {
		info := in.edit(e)
		info.IdsFreeBefore = s.idsFreeBefore
		if parent := in.parentOf(s, e.ID()); parent == previous.GetId() {
			info.Parent = parent
		}
	}
	wasPushed, isCopy := s == in.head || in.offer.GetWholeDisk(), len(s.copy.GetIdentity()) > 0
	if good := s.GetGood() && s.inOrder; wasPushed && isCopy && good != s.copy.GetGood() {
		in.edit(e).Good = good
	}
}

func (in *installation) addCheckpoint(disk uint64, s *slot) (*record.Entry, error) {
	source, err := in.finished(s.GetIdentity())
	if err != nil {
		return nil, err
	}
	if source.Info().GetKind() != in.offer.GetDisk().GetKind() {
		return nil, malformed("a checkpoint is not of its disk's kind")
	}
	info, err := in.newRecord(in.described[s.GetId()], s == in.head && !in.offer.GetWholeDisk())
	if err != nil {
		return nil, err
	}
	info.Id = s.id
	if s.id == 0 {
		in.ch.SkipIDs(s.idsFreeBefore + 1)
		info.Id = in.ch.NewestID()
	}
	in.ch.UseSkippedID()
	info.Tenant, info.Disk = in.tenant.ID(), disk
	info.Kind, info.Size = source.Info().GetKind(), source.Info().GetSize()
	info.Identity, info.IdsFreeBefore, info.Parent = s.GetIdentity(), s.idsFreeBefore, in.parentOf(s, info.GetId())
	info.Good = s.GetGood() && s.inOrder
	in.ch.PutCopy(info, source.Info())
	return info, in.claimName(info)
}

// newRecord checks what the sender says of a checkpoint. One that was asked for by name is kept for good.
func (in *installation) newRecord(described *record.Entry, byName bool) (*record.Entry, error) {
	info := &record.Entry{
		Name: described.GetName(), CreatedUnixNano: min(described.GetCreatedUnixNano(), in.ch.Now),
		Message: described.GetMessage(), Ancestors: in.ancestorsOf(described),
		Versioning: described.GetVersioning(), VersionedUnixNano: described.GetVersionedUnixNano(),
	}
	if !byName {
		info.Automatic, info.ExpiresUnixNano = described.GetAutomatic(), max(0, described.GetExpiresUnixNano())
	}
	if _, known := record.Versioning_name[int32(info.GetVersioning())]; !known {
		return nil, malformed("a checkpoint has no known kind of versioning")
	}
	return info, cmp.Or(vfs.CheckName(info.GetName()), catalog.CheckMessage(info.GetMessage()),
		catalog.Relabel(info, nil, catalog.LabelsOf(described)))
}

// parentOf returns the id here of a checkpoint's nearest parent that is here, and that is older than its own id.
func (in *installation) parentOf(s *slot, own uint64) uint64 {
	for child, id := s.GetId(), s.GetParent(); id != 0 && id < child; child, id = id, in.parents[id] {
		if here := in.records[id].GetId(); here != 0 && here < own {
			return here
		}
	}
	return 0
}

// ancestorsOf keeps those of a checkpoint's ancestors that are here, one for each other disk.
func (in *installation) ancestorsOf(described *record.Entry) (kept []*record.Ancestor) {
	seen := map[uint64]bool{0: true}
	if in.disk != nil {
		seen[in.disk.ID()] = true
	}
	for _, ancestor := range described.GetAncestors() {
		here := in.records[ancestor.GetCheckpoint()]
		isOwn := in.described[ancestor.GetCheckpoint()] != nil
		if !seen[here.GetDisk()] && !isOwn && len(kept) < history.MaxAncestors {
			seen[here.GetDisk()] = true
			kept = append(kept,
				&record.Ancestor{Disk: here.GetDisk(), Checkpoint: here.GetId(), Merged: ancestor.GetMerged()})
		}
	}
	slices.SortFunc(kept, func(a, b *record.Ancestor) int { return cmp.Compare(a.GetCheckpoint(), b.GetCheckpoint()) })
	return kept
}

// claimName settles a clash between the name of a new checkpoint and that of another. Nothing is ever replaced: one of
// the two gets its id added to its name.
func (in *installation) claimName(info *record.Entry) error {
	var holder *catalog.Entry
	if in.disk != nil {
		holder = in.disk.Checkpoint(info.GetName())
	}
	renamed := info
	switch {
	case in.names[info.GetName()]:
	case holder == nil:
		in.names[info.GetName()] = true
		return nil
	case info.GetAutomatic():
	case holder.Info().GetImage():
		return errs.New(errs.ErrExists, "%s is another checkpoint here, and an image", in.Catalog.RefOf(holder.ID()))
	case len(holder.Info().GetIdentity()) > 0, holder.Info().GetAutomatic(), in.offer.GetForce():
		// The sender has used the name again, or nobody here chose it.
		in.names[info.GetName()], renamed = true, in.edit(holder)
	default:
		return errs.New(errs.ErrExists,
			"another checkpoint here is called %s; remove it, or push with force, which renames it",
			in.Catalog.RefOf(holder.ID()))
	}
	renamed.Name = fmt.Sprintf("%.40s-%d", renamed.GetName(), renamed.GetId())
	if in.names[renamed.GetName()] || in.disk != nil && in.disk.Checkpoint(renamed.GetName()) != nil {
		return errs.New(errs.ErrExists, "two checkpoints would be called %q", renamed.GetName())
	}
	in.names[renamed.GetName()] = true
	return nil
}
