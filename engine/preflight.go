package engine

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

// Preflight fails as a start would for a data directory that it cannot read, or a bucket or a key that does not go with it.
// It changes nothing and takes no lock, so a server may be running. It does not replay the journal.
// With no directory, it judges the bucket alone. With neither a bucket nor a key, it does not ask for a key.
func Preflight(ctx context.Context, dir string, opts Options) (outlook Outlook, err error) {
	if err := opts.fillDefaults(); err != nil {
		return outlook, err
	}
	d := newDataDir(dir, &opts)
	if dir != "" {
		if err := d.inspect(); err != nil {
			return outlook, err
		}
		state, err := replica.ReadState(d.fs, d.path(replicaFile))
		if err != nil {
			return outlook, err
		} else if d.cluster = state.GetCluster(); d.cluster != nil {
			outlook.Node = state.GetName()
		}
	}
	if outlook.Readable = true; d.used && !d.owner.inFolder() {
		outlook.Bucket = d.owner.bucket()
	}
	e := newEngine(opts, d)
	defer e.packMemory.Close()
	defer e.startClose(ErrClosed)
	if opts.Bucket == nil {
		return outlook, e.tryFolder(ctx)
	}
	e.packs = e.newStore(opts.Bucket, opts.BucketName, nil)
	if err := e.packs.Load(ctx); err != nil {
		return outlook, err
	}
	head, found := e.packs.Head()
	outlook.HasStore, outlook.IsOurs = found, found && e.hasJournalOf(head)
	if !found && !e.isMovingToBucket() {
		if err := e.requireNoLostHead(ctx); err != nil {
			return outlook, err
		}
	}
	switch {
	case !found && outlook.Bucket != "":
		err = e.errStoreElsewhere()
	case !found && d.cluster != nil:
		err = errs.New(ErrNotFound, "%s holds no store; every node needs the cluster's --bucket", opts.BucketName)
	case !found:
		unused := e.packs.RequireUnused(ctx, d.id.Journal)
		return outlook, cmp.Or(e.tryFolder(ctx), unused)
	case d.cluster != nil && !outlook.IsOurs:
		err = e.errNotTheClusters()
	case d.cluster != nil && !e.owns(head):
		err = e.errTakenFromCluster(head)
	case d.used && !outlook.IsOurs:
		err = e.errAnotherStore()
	case d.used && !opts.ReadOnly && d.cluster == nil:
		_, err = e.requireResumable()
	}
	return outlook, cmp.Or(err, e.refuseDowngrade(found))
}

func (e *Engine) hasJournalOf(head packs.Head) bool {
	if c := e.dir.cluster; c != nil { // a new node has no journal yet
		return uint32(head.Journal) == c.GetJournal()
	}
	return e.dir.used && head.Journal == e.dir.id.Journal
}

// tryFolder judges the store that is in the data directory's own folder, if there is one. That takes the bucket's place.
func (e *Engine) tryFolder(ctx context.Context) error {
	if !e.dir.wasInFolder() {
		return nil
	}
	keyless := e.inFolder() && e.opts.Key == nil
	var err error
	e.opts.BucketName = e.dir.path(bucketDir)
	if e.packs, err = e.openFolder(); err != nil {
		return err
	}
	err = e.packs.Load(ctx)
	switch head, found := e.packs.Head(); {
	case keyless && errors.Is(err, ErrWrongKey):
		err = nil
	case err != nil:
	case !found:
		err = cmp.Or(e.requireNoLostHead(ctx), e.errFolderGone())
	case !e.hasJournalOf(head):
		err = e.errAnotherStore()
	default:
		err = e.refuseDowngrade(found)
	}
	return errors.Join(err, e.folder.Close())
}
