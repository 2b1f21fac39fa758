package store

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/internal/errs"
)

// Outlook is what a start would find.
type Outlook struct {
	// Readable is set if the data directory is sound, whatever is wrong with its store.
	Readable bool
	// Node is the data directory's name in its cluster, if it has one.
	Node string
	// Bucket is the one that the data directory last used. It is empty for none, or for the folder inside it.
	Bucket string
	// HasStore is set if the bucket of the Options holds one, and IsOurs if that is the data directory's.
	HasStore, IsOurs bool
}

// Preflight fails as a start would for a data directory that it cannot read, or a bucket or a key that does not go with
// it. It changes nothing and takes no lock, so a server may be running. It does not replay the journal. With no
// directory, it judges the bucket alone. With neither a bucket nor a key, it does not ask for a key.
func Preflight(ctx context.Context, dir string, opts Options) (outlook Outlook, err error) {
	d := newDataDir(dir, &opts)
	var locked error
	if dir != "" {
		if err := d.inspect(); err != nil {
			return outlook, err
		}
		if opts.Key != nil || opts.Bucket != nil {
			locked = d.unlock()
		}
		state, err := replica.ReadState(d.fs, d.path(replicaFile))
		if err != nil {
			return outlook, err
		}
		if d.cluster = state.GetCluster(); d.cluster != nil {
			outlook.Node = state.GetName()
		}
	}
	outlook.Readable = true
	if d.used && !d.owner.inFolder() {
		outlook.Bucket = d.owner.bucket()
	}
	if locked != nil {
		return outlook, locked
	}
	s := newStore(opts, d)
	defer s.packMemory.Close()
	defer s.life.End(errs.ErrClosed)
	if opts.Bucket == nil {
		return outlook, s.checkFolder(ctx)
	}
	s.packs = s.newPacks(opts.Bucket, opts.BucketName)
	if err := s.packs.Load(ctx); err != nil {
		return outlook, err
	}
	if err := s.refuseFolderAsBucket(); err != nil {
		return outlook, err
	}
	head, found := s.packs.Head()
	outlook.HasStore, outlook.IsOurs = found, found && s.hasJournalOf(head)
	if !found && !s.isMovingToBucket() {
		if err := s.requireNoLostHead(ctx); err != nil {
			return outlook, err
		}
	}
	switch {
	case !found && outlook.Bucket != "":
		err = s.errStoreElsewhere()
	case !found && d.cluster != nil:
		err = errs.New(errs.ErrNotFound, "%s holds no store; every node needs the cluster's --bucket", opts.BucketName)
	case !found:
		unused := s.packs.RequireUnused(ctx, d.id.Journal)
		return outlook, cmp.Or(s.checkFolder(ctx), unused)
	case d.cluster != nil && !outlook.IsOurs:
		err = s.errNotTheClusters()
	case d.cluster != nil && !s.owns(head):
		err = s.errTakenFromCluster(head)
	case d.used && !outlook.IsOurs:
		err = s.errAnotherStore()
	case d.used && !opts.ReadOnly && d.cluster == nil:
		_, err = s.requireResumable()
	}
	return outlook, cmp.Or(err, s.refuseDowngrade(found))
}

func (s *Store) hasJournalOf(head packs.Head) bool {
	if c := s.dir.cluster; c != nil { // A new node has no journal yet.
		return uint32(head.Journal) == c.GetJournal()
	}
	return s.dir.used && head.Journal == s.dir.id.Journal
}

// checkFolder judges the store that is in the data directory's own folder, if there is one. That takes the bucket's
// place.
func (s *Store) checkFolder(ctx context.Context) error {
	if !s.dir.wasInFolder() {
		return nil
	}
	keyless := s.InFolder() && s.opts.Key == nil
	var err error
	s.opts.BucketName = s.dir.path(bucketDir)
	if s.packs, err = s.openFolder(); err != nil {
		return err
	}
	err = s.packs.Load(ctx)
	switch head, found := s.packs.Head(); {
	case keyless && errors.Is(err, errs.ErrWrongKey):
		err = nil
	case err != nil:
	case !found:
		err = s.requireNoLostHead(ctx)
		if err == nil {
			err = s.errFolderGone()
		}
	case !s.hasJournalOf(head):
		err = s.errAnotherStore()
	default:
		err = s.refuseDowngrade(found)
	}
	return errors.Join(err, s.folder.Close())
}
