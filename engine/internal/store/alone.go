package store

import (
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/lineage"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file opens a replica's data directory without its cluster.

// inspectReplica refuses a replica's data directory, unless Options.Alone is set. It changes nothing.
func (s *Store) inspectReplica() error {
	d := s.dir
	state, err := replica.ReadState(d.fs, d.path(replicaFile))
	switch {
	case err != nil || state.GetCluster() == nil:
		return err
	case !s.opts.Alone:
		return errs.New(errs.ErrInvalid, "%s is that of node %s of a cluster; start it with --node, --zone and "+
			"--peers, or if most of the cluster is lost for good, with --alone", d.root, state.GetName())
	case state.GetBase() == nil:
		return errs.New(errs.ErrNotFound, "node %s has no copy of its cluster's journal; use another replica, or "+
			"--take-over", state.GetName())
	case s.InFolder():
		return errs.New(errs.ErrInvalid, "node %s needs its cluster's --bucket", state.GetName())
	}
	synced := state.GetSynced()
	d.cluster, d.used, d.id.Start = state.GetCluster(), true, max(d.id.Start, state.GetStart())
	epoch := journal.Epoch(d.id.Journal)<<32 | journal.Epoch(synced.GetTerm())
	d.synced = journal.Position{Epoch: epoch, Byte: synced.GetPlace(), Ops: synced.GetOps()}
	d.replica, err = replica.Inspect(state, d.journalOptions())
	if err == nil && state.GetLeft() && len(d.owner.lineage()) > 0 { // An earlier start with --alone was cut short.
		d.replica.Lineage = laterOf(d.replica.Lineage, d.owner.lineage())
	}
	return err
}

func laterOf(a, b lineage.Lineage) lineage.Lineage {
	if b.Last().GetEpoch() > a.Last().GetEpoch() {
		return b
	}
	return a
}

// mayDropTail reports whether a replica that has diverged from the bucket has done so only in writes that it does not
// know to be committed. That is the usual state of a leader that crashed.
func (s *Store) mayDropTail() bool {
	head, _ := s.packs.Head()
	log := s.dir.replica
	return log != nil && log.Committed <= s.packs.Contents().End.Byte &&
		lineage.Compare(log.Lineage, head.Lineage, log.Committed) != lineage.Different
}

// leaveCluster records that a replica may never rejoin its cluster. It must be called before the journal is written.
// A read-only Store works on a copy instead.
func (s *Store) leaveCluster() error {
	d := s.dir
	switch {
	case d.replica == nil:
		return nil
	case s.opts.ReadOnly:
		return d.useCopy(d.replica.Committed)
	}
	state := d.replica.State
	state.Left = true
	if err := replica.WriteState(d.fs, d.path(replicaFile), state); err != nil {
		return err
	}
	if err := d.writeIdentity(d.id); err != nil {
		return errs.New(errs.ErrFailed, "leave the cluster: %w", err)
	}
	return nil
}

// resumeAlone takes the bucket from the cluster, after which the data directory is like any other.
func (s *Store) resumeAlone() error {
	if err := s.resume(); err != nil {
		return err
	}
	if err := s.opts.FS.Remove(s.dir.path(replicaFile)); err != nil {
		return errs.New(errs.ErrFailed, "leave the cluster: %w", err)
	}
	s.opts.Log.Warn("this node has left its cluster, and fenced it; the other nodes' data directories are of no more " +
		"use")
	return nil
}
