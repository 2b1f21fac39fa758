package store

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// Member is the data directory of one node of a cluster. It outlives the node's Stores, each of which stands by and
// then perhaps leads for one term. A deposed leader's memory may hold what the log has lost, so a Store is never used
// again.
type Member struct {
	opts Options
	dir  *dataDir

	lastBucket      *packs.Store // the last Store's view of the bucket, so that a failover need not read it
	bucketMoved     atomic.Bool  // that view is out of date, so the next Store must read HEAD
	bucketConfirmed atomic.Bool  // the other nodes have the same bucket
	bucketPresumed  atomic.Bool  // they had when it was last up, and it cannot be asked now
}

// OpenMember locks a data directory. Until ctx ends, it also deletes the node's old copies of itself.
func OpenMember(ctx context.Context, dir string, opts Options) (*Member, error) {
	data, err := openDataDir(dir, &opts)
	if err != nil {
		return nil, err
	}
	data.stamp(&opts)
	go data.expireCopiesDaily(ctx, &opts)
	m := &Member{opts: opts, dir: data}
	m.opts.fitTo(data)
	return m, nil
}

// Close releases the data directory.
func (m *Member) Close() error {
	if _, lent := m.dir.lock.(noLock); !lent { // A Found that has failed leaves the directory unlocked.
		m.dir.stamp(&m.opts)
	}
	return m.dir.lock.Close()
}

// Describe fills in what a node needs to know of its data directory and its bucket.
func (m *Member) Describe(node *replica.Options) {
	path := m.dir.path(replicaFile)
	node.FS, node.Path, node.Log = m.opts.FS, path, m.opts.Log
	node.Locate = func() *record.Location { return m.opts.Locate(path) }
	node.BucketName, node.NewestFormat = m.opts.BucketName, m.opts.NewestFormat
	node.HasData, node.HasStore = m.dir.used, m.dir.used || m.opts.TakeOver
}

// NewStore returns a Store that follows the group's log. StandBy comes next, and Close in any case.
func (m *Member) NewStore(g *replica.Group) *Store {
	dir := *m.dir
	dir.lock = noLock{}
	s := newStore(m.opts, &dir)
	s.member, s.group, s.journal = m, g, g.Reader()
	s.cluster = g.Cluster()
	return s
}

// Found makes the data directory's store that of a new cluster. It is given a function that opens the store as a single
// server would, which also makes it, takes it over or moves it. That function must flush the store, and return it
// closed.
func (m *Member) Found(
	runAlone func(dir string, opts Options) (*Store, error),
) (*replica.Cluster, *replica.Base, error) {
	_ = m.dir.lock.Close() // The single server takes it.
	m.dir.lock = noLock{}
	opts := m.opts
	opts.Founding = true
	s, err := runAlone(m.dir.root, opts)
	if err != nil {
		return nil, nil, err
	}
	head, held := s.packs.Latest()
	end := s.journal.Position()
	if held.Position.Ops != end.Ops || held.Position != s.index.Applied().GetPosition().Journal() {
		return nil, nil, errs.New(errs.ErrBucket, "a cluster starts from the bucket, and %s did not take all of the "+
			"store", m.opts.BucketName)
	}
	dir, err := openDataDir(m.dir.root, &m.opts)
	if err != nil {
		return nil, nil, err
	}
	m.dir = dir
	cluster := &replica.Cluster{Id: head.Owner, Journal: uint32(head.Journal), Genesis: end.Byte}
	genesis := &replica.Point{Term: uint64(uint32(end.Epoch)), Place: end.Byte, Ops: end.Ops}
	return cluster, &replica.Base{Point: genesis, Lineage: head.Lineage}, nil
}

// Journal says where the journal's files are. It is part of replica.Host, as are the next three methods.
func (m *Member) Journal() journal.Options { return m.dir.journalOptions() }

// Adopt empties the journal, and makes it a cluster's.
func (m *Member) Adopt(c *replica.Cluster) error { return m.dir.adopt(journal.ID(c.GetJournal())) }

// KeepCopy copies the data directory into a folder inside it, before the log is cut back to the shared place.
func (m *Member) KeepCopy(from, settled, shared int64) error {
	if err := m.dir.keepCopy(&m.opts, from, settled); err != nil {
		return err
	}
	// A restart forgets how much of the log was committed, so the index may have taken in some of what is dropped.
	s := &Store{opts: m.opts, dir: m.dir}
	if s.openIndex() != nil {
		return m.DropIndex()
	}
	applied := s.index.Applied().GetEnd().GetByte()
	if err := s.index.Close(); err != nil || applied <= shared {
		return err
	}
	return m.DropIndex()
}

// HasObject reports whether the node's bucket has an object.
func (m *Member) HasObject(ctx context.Context, key string) (bool, error) {
	_, err := m.opts.Bucket.Get(ctx, key, 0, nil)
	if errors.Is(err, backends.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// DropIndex deletes the index, which the next Store starts again from the bucket. No Store may be open.
func (m *Member) DropIndex() error { return m.opts.FS.RemoveAll(m.dir.path(indexDir)) }

type noLock struct{}

func (noLock) Close() error { return nil }
