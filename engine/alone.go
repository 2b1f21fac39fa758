package engine

import (
	"cmp"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// leaveCluster refuses a replica's data directory, unless Options.Alone is set. Then recover calls
// leave before it touches the journal, which the cluster could not take back afterwards.
// A read-only engine works on a copy instead.
func (e *Engine) leaveCluster() error {
	d := e.dir
	state, err := replica.ReadState(d.fs, d.path(replicaFile))
	switch {
	case err != nil || state.GetCluster() == nil:
		return err
	case !e.opts.Alone:
		return errs.New(ErrInvalid, "%s is that of node %s of a cluster; start it with --node, --zone and --peers, "+
			"or if most of the cluster is lost for good, with --alone", d.root, state.GetName())
	case state.GetBase() == nil:
		return errs.New(ErrNotFound, "node %s has no copy of its cluster's journal; use another replica, or --take-over", state.GetName())
	case e.inFolder():
		return errs.New(ErrInvalid, "node %s needs its cluster's --bucket", state.GetName())
	}
	synced := state.GetSynced()
	d.cluster, d.used, d.id.Start = state.GetCluster(), true, max(d.id.Start, state.GetStart())
	d.synced = journal.Position{Epoch: journal.Epoch(d.id.Journal)<<32 | journal.Epoch(synced.GetTerm()), Byte: synced.GetPlace(), Ops: synced.GetOps()}
	d.leave = func() error {
		if err := e.skipToBucket(); err != nil {
			return err
		} else if e.opts.ReadOnly {
			return d.useCopy(min(d.synced.Byte, e.packs.Contents().Position.Byte))
		}
		state.Left, d.id.Checksum = true, d.id.checksum()
		return cmp.Or(replica.WriteState(d.fs, d.path(replicaFile), state), d.writeIdentity(d.id))
	}
	return nil
}

// skipToBucket has the journal go on as after a take-over, if the bucket has left this replica behind. All that
// the replica then holds is in the bucket, or was never committed.
func (e *Engine) skipToBucket() error {
	d, flushed := e.dir, e.flushed()
	files, err := journal.OpenCopy(d.journalOptions())
	if err != nil {
		return err
	}
	defer files.Close()
	term, end := uint32(d.synced.Epoch), d.synced.Byte
	err = files.Scan(end, func(b journal.Batch, _ bool) error {
		term, end = max(term, uint32(b.Term)), b.End
		return nil
	})
	if err == nil && (end < flushed.Position.Byte || term < uint32(flushed.Position.Epoch)) {
		d.follow(d.id.Journal, journal.Position{Byte: max(end, flushed.End.Byte, d.id.Start)})
	}
	return err
}

// resumeAlone takes the bucket from the cluster, after which the data directory is like any other.
func (e *Engine) resumeAlone() error {
	if err := e.resume(); err != nil {
		return err
	} else if err := e.opts.fs.Remove(e.dir.path(replicaFile)); err != nil {
		return errs.New(ErrFailed, "leave the cluster: %w", err)
	}
	e.opts.Log.Warn("this node has left its cluster, and fenced it; the other nodes' data directories are of no more use")
	return nil
}
