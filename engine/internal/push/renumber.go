package push

import (
	"maps"
	"slices"

	"github.com/coppicefs/coppice/engine/internal/catalog"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// renumber gives an arriving tenant the ids of this store, and takes them from the op as skipped ones.
//
// Ids are compared, to tell which of two entries is older, and many refer to entries that have been removed. So every
// id that the tenant mentions gets a new one, in the same order. All are above the source's last id, because some
// numbers in trees are made from ids: those in Object Locks, and the inode numbers in a linked disk's checkpoints.
//
// findImage returns the record of this store's copy of an image, or nil.
func renumber(ch *catalog.Change, install *Install, tenant uint64, findImage func(*Offered) *record.Entry) {
	fields, tokens := []*uint64{}, map[uint64]bool{}
	for _, moved := range install.GetEntries() {
		info := moved.GetState().GetEntry()
		info.FirstId, info.Tenant, info.IdsFreeBefore = info.StableID(), tenant, 0
		tokens[info.GetId()] = info.GetKind() == record.Kind_KIND_TOKEN
	}
	for _, moved := range install.GetEntries() {
		forgetSource(moved.GetState(), tokens)
		fields = appendIDFields(fields, moved.GetState())
	}
	for _, receipt := range install.GetReceipts() {
		if receipt.GetTenant() != record.DefaultTenant {
			receipt.Tenant = tenant
		}
		fields = append(fields, &receipt.First, &receipt.Last)
	}

	newIDs := map[uint64]uint64{}
	for _, field := range fields {
		newIDs[*field] = 0
	}
	delete(newIDs, 0)
	ch.SkipIDs(max(install.GetLastId(), ch.NewestID()) - ch.NewestID())
	for _, id := range slices.Sorted(maps.Keys(newIDs)) {
		ch.SkipIDs(1)
		newIDs[id] = ch.NewestID()
	}
	for _, image := range install.GetImages() {
		if here := findImage(image); here != nil {
			newIDs[image.GetId()], newIDs[image.GetDisk()] = here.GetId(), here.GetDisk()
		}
	}
	for _, field := range fields {
		*field = newIDs[*field]
	}
}

// forgetSource clears the parts of a state that count by the source's clocks, or name its administrators.
func forgetSource(state *record.State, tenantsTokens map[uint64]bool) {
	for _, lease := range state.GetLeases().GetLeases() {
		if !tenantsTokens[lease.GetToken()] {
			lease.Token = 0
		}
		if terms := lease.GetTerms(); terms != nil {
			terms.Absence = nil
		}
	}
	resume := state.GetResume()
	if resume == nil {
		return
	}
	resume.Absence = nil
	endings := []*record.Ending{resume.GetLast(), resume.GetBeforeLapses()}
	for _, lapse := range resume.GetLapses() {
		endings = append(endings, lapse.GetEnding())
	}
	for _, ending := range endings {
		if ending != nil {
			ending.Breaks = 0
		}
	}
}

// appendIDFields lists every field of a state that holds the id of an entry in its tenant, or of an image.
func appendIDFields(fields []*uint64, state *record.State) []*uint64 {
	e := state.GetEntry()
	fields = append(fields, &e.Id, &e.Disk, &e.Parent, &e.Origin, &e.MadeBy, &e.LinkedTo, &e.TokensEndedThrough)
	for _, ancestor := range e.GetAncestors() {
		fields = append(fields, &ancestor.Disk, &ancestor.Checkpoint)
	}
	if token := e.GetToken(); token != nil {
		fields = append(fields, &token.Target)
	}
	for _, lease := range state.GetLeases().GetLeases() {
		fields = append(fields, &lease.Token)
	}
	for _, rollback := range state.GetLeases().GetRollbacks() {
		fields = append(fields, &rollback.Disk, &rollback.Before, &rollback.After)
	}
	resume := state.GetResume()
	for _, try := range []*record.Try{resume.GetRunning(), resume.GetLastTry(), resume.GetInterruptedTry()} {
		if try != nil {
			fields = append(fields, &try.Before, &try.After, &try.LastId)
		}
	}
	return fields
}
