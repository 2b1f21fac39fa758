package catalog

import (
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/store"
)

// load builds the catalog from the states of the last commit, and the ops that follow them.
func (c *Catalog) load(found *store.Recovered) error {
	c.Links.Load()
	if err := c.loadStates(found); err != nil {
		return err
	}
	salvaged, err := c.replay(found)
	if err != nil {
		return err
	}
	c.resumeSessions(found, salvaged)
	if salvaged { // A commit moves the start of the next replay past the damage.
		if err := c.Store.Commit(); err != nil {
			return err
		}
	}
	c.tidyAfterRecovery()
	return nil
}

// addDefaultTenant adds the tenant that every catalog has, even where it is not stored.
func (c *Catalog) addDefaultTenant() error {
	return c.set(&record.Entry{Id: record.DefaultTenant, Name: auth.DefaultTenant, Kind: record.Kind_KIND_TENANT})
}

// Operator returns the operator, in the default tenant. The catalog must have been loaded.
func (c *Catalog) Operator() *auth.Caller {
	return c.Registry.Operator(c.Registry.Tenant(record.DefaultTenant))
}

func (c *Catalog) loadStates(found *store.Recovered) error {
	c.Lock()
	defer c.Unlock()
	if err := c.addDefaultTenant(); err != nil {
		return err
	}
	for _, state := range found.States {
		if err := c.set(state.GetEntry()); err != nil {
			return err
		}
	}
	c.lastID = max(c.lastID, found.LastID)

	flushed, committed := c.Store.Flushed(), found.Committed.Byte
	for _, state := range found.States {
		id := state.GetEntry().GetId()
		if id == record.DefaultTenant {
			c.Volumes.SetLastBreak(state.GetResume().GetLastBreak())
			c.returns.clock = state.GetResume().GetAbsenceClock()
		}
		if ns := c.namespaces[id]; ns != nil {
			ns.receipts = state.GetReceipts()
		}
		e := c.entries[id]
		if e == nil {
			continue
		}
		e.Load(state)
		e.Leases.Load(state.GetLeases())
		e.absence = state.GetResume().GetAbsence()
		changedSinceFlush := committed > flushed.Position.Byte && !sameContent(flushed.States[id], state)
		if changedSinceFlush || e.Tenant().BucketIsBehind() {
			e.NoteWrite(committed)
		}
	}
	return nil
}

// sameContent compares an encoded state with another. It ignores their resume records, since opening a session is no
// write.
func sameContent(encoded string, state *record.State) bool {
	decoded := &record.State{}
	err := record.Decode([]byte(encoded), decoded)
	decoded.Resume = state.GetResume()
	return err == nil && proto.Equal(decoded, state)
}

// resumeSessions records how the sessions of the last run ended. A session with a lease goes on instead, unless synced
// changes may have been lost.
func (c *Catalog) resumeSessions(found *store.Recovered, salvaged bool) {
	c.Lock()
	defer c.Unlock()
	var survived int64 // Every write from before this time is known to be there.
	if flushed := c.Store.Flushed().Time; !flushed.IsZero() {
		survived = flushed.UnixNano()
	}
	how, mayHaveLost := c.noteBreak(found, salvaged, survived)
	if !salvaged { // The journal holds every write that returned before anything else in the journal began.
		survived = max(survived, c.newestTime())
	}
	for _, e := range c.Select(func(e *Entry) bool { return len(e.Resume().GetWriters()) > 0 }) {
		e.EndWritersOfLastRun(how, survived, func(w *record.Writer) bool {
			return !mayHaveLost && e.Leases.Holds(w.GetLease())
		})
	}
	operator := c.Operator()
	for _, e := range c.entries {
		e.Leases.AwaitClients(operator, mayHaveLost)
	}
}

// newestTime returns when the last entry was made or written.
func (c *Catalog) newestTime() (unixNano int64) {
	for _, e := range c.entries {
		unixNano = max(unixNano, e.Resume().GetWrittenUnixNano(), e.Info().GetCreatedUnixNano())
	}
	for id := range c.namespaces {
		unixNano = max(unixNano, c.infoOf(id).GetCreatedUnixNano())
	}
	for token := range c.Registry.Tokens() {
		unixNano = max(unixNano, token.GetCreatedUnixNano())
	}
	return unixNano
}

// noteBreak returns how the last run's sessions ended, and whether synced changes may have been lost. If this start may
// have lost them, it records a break.
func (c *Catalog) noteBreak(found *store.Recovered, salvaged bool, survived int64) (how record.How, mayHaveLost bool) {
	last := c.Volumes.LastBreak()
	restored := found.LeftCluster || !c.Store.InCluster() && found.JournalStart != last.GetStart()
	switch {
	case c.Store.Deposed():
		return record.How_HOW_FENCED, true
	case restored:
		how = record.How_HOW_RESTORED
	case salvaged:
		how = record.How_HOW_CRASH
	default:
		return record.How_HOW_CRASH, false
	}
	ending := &record.Ending{
		How: how, EndedUnixNano: c.Now().UnixNano(),
		SurvivedUnixNano: survived, Breaks: last.GetEnding().GetBreaks() + 1,
	}
	change := &record.ResumeChange{
		Entry: record.DefaultTenant, Break: &record.Break{LastId: c.lastID, Start: found.JournalStart, Ending: ending},
	}
	if !c.Volumes.ReadOnly { // A journal that refuses the op refuses writes too, and must not stop reads.
		_, _ = c.Store.AppendOp(&record.Op{Resume: change}, journal.Freeing)
	}
	c.applyResume(change)
	return how, true
}

// tidyAfterRecovery removes the nameless entries of the last run's imports and exports, and schedules a sweep.
func (c *Catalog) tidyAfterRecovery() {
	c.Lock()
	defer c.Unlock()
	for _, e := range c.entries {
		if e.Name() == "" && e.Info().GetStaging() == nil && !c.isImageCopy(e) {
			c.remove(e)
		}
		e.MarkUnswept()
		if e.Ready() != nil {
			c.Store.WakeCleaner()
		}
	}
}

// EndLocalSessions records that a shutdown has interrupted the sessions in this process. It follows volume.Group.Stop.
func (c *Catalog) EndLocalSessions() {
	c.RLock()
	open := c.Select(func(e *Entry) bool { return len(e.Sessions()) > 0 })
	c.RUnlock()
	for _, e := range open {
		e.EndLocalWriters()
	}
}
