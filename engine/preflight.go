package engine

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
)

// Outlook is what a start would find.
type Outlook struct {
	// Bucket is the one that the data directory last used. It is empty for none, or for the folder inside it.
	Bucket string
	// HasStore is set if the bucket of the Options holds one, and IsOurs if that is the data directory's.
	HasStore, IsOurs bool
}

// Preflight fails as Open would for a data directory that it cannot read, or a bucket or a key that does not go with it.
// It changes nothing and takes no lock, so a server may be running. It does not replay the journal.
// With no directory, it judges the bucket alone. With neither a bucket nor a key, it does not ask for a key.
func Preflight(ctx context.Context, dir string, opts Options) (outlook Outlook, err error) {
	if err := opts.fillDefaults(); err != nil {
		return outlook, err
	}
	d := &dataDir{fs: opts.fs, root: dir, home: dir, owner: &owner{}}
	if dir != "" {
		err = d.inspect()
	}
	if err != nil {
		return outlook, err
	} else if d.used && !d.owner.inFolder() {
		outlook.Bucket = d.owner.bucket
	}
	e := newEngine(opts, d)
	defer e.packMemory.Close()
	defer e.startClose(ErrClosed)
	if opts.Bucket == nil {
		if err = e.tryFolder(ctx); opts.Key == nil && errors.Is(err, ErrWrongKey) {
			err = nil
		}
		return outlook, err
	}
	e.packs = e.newStore(opts.Bucket, opts.BucketName, nil)
	if err := e.packs.Load(ctx); err != nil {
		return outlook, err
	}
	head, found := e.packs.Head()
	outlook.HasStore, outlook.IsOurs = found, found && d.used && head.Journal == d.id.Journal
	switch {
	case !found && outlook.Bucket != "":
		err = e.errStoreElsewhere()
	case !found:
		err = cmp.Or(e.tryFolder(ctx), e.packs.RequireUnused(ctx, d.id.Journal))
	case d.used && !outlook.IsOurs:
		err = e.errAnotherStore()
	case d.used && d.cluster == nil && !opts.ReadOnly && !e.owns(head):
		err = e.refuseOrRescue(head)
	}
	return outlook, cmp.Or(err, e.refuseDowngrade(found))
}

// tryFolder reads the store that is in the data directory's own folder, if there is one.
func (e *Engine) tryFolder(ctx context.Context) error {
	if !e.dir.used || e.dir.owner.bucket != bucketDir {
		return nil
	} else if _, err := e.opts.fs.Stat(e.dir.path(bucketDir)); errors.Is(err, fs.ErrNotExist) { // which opening it would make
		return e.errFolderGone()
	}
	folder, err := e.openFolder()
	if err != nil {
		return err
	}
	err = folder.Load(ctx)
	if _, found := folder.Head(); err == nil && !found {
		err = e.errFolderGone()
	}
	return errors.Join(err, e.folder.Close())
}
