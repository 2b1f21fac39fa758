package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/engine/internal/cache"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file decides, at a start, what a data directory and a bucket are to each other.

// startPatience bounds each step of a start that waits for the bucket.
const startPatience = 45 * time.Second

// attach opens the bucket and recovers the store.
func (e *Engine) attach() error {
	if err := e.inspectReplica(); err != nil {
		return err
	} else if err := e.openBucket(); err != nil {
		return err
	} else if err := e.loadHead(); err != nil {
		return err
	}
	head, found := e.packs.Head()
	if err := e.refuseDowngrade(found); err != nil {
		return err
	}
	switch {
	case !found:
		return e.attachWithoutHead()
	case !e.dir.used && e.opts.ReadOnly:
		return e.follow(head)
	case !e.dir.used && (e.opts.TakeOver || e.packs.HeadIsLost()):
		return e.takeOver()
	case !e.dir.used && !e.owns(head):
		return errs.New(ErrFenced, "%s holds a store that a server on %q owns; pass --take-over to replace that server, "+
			"or --read-only to read beside it", e.opts.BucketName, head.Host)
	case head.Journal != e.dir.id.Journal:
		return e.errAnotherStore()
	case e.opts.ReadOnly:
		return e.readOwnJournal(head)
	case e.dir.cluster != nil:
		return e.resumeAlone()
	}
	return e.resume()
}

// loadHead falls back on a spare HEAD under Options.Salvage.
func (e *Engine) loadHead() error {
	if err := patiently(e.packs.Load); err != nil {
		return err
	}
	if _, found := e.packs.Head(); found || !e.opts.Salvage || e.isMovingToBucket() {
		return nil
	}
	if err := e.packs.LoadSpare(e.closing, e.maySalvageFrom); err != nil {
		return err
	}
	if e.packs.HeadIsLost() {
		e.opts.Log.Warn("the bucket has lost its HEAD, so this start goes by the spare one in a manifest",
			"flushed", e.packs.Contents().Time)
	}
	return nil
}

// maySalvageFrom passes over a manifest that an owner stored after this data directory had fenced it.
func (e *Engine) maySalvageFrom(head packs.Head, held packs.Contents) bool {
	if !e.dir.used || head.Journal != e.dir.id.Journal || head.Generation >= e.dir.owner.state().GetGeneration() {
		return true
	}
	standing, err := e.compareWithBucket(head, held)
	return err != nil || standing == holdsBucket // An error comes up again when the chosen one is judged.
}

func (e *Engine) isMovingToBucket() bool {
	return e.dir.wasInFolder() && !e.inFolder() && !e.opts.ReadOnly
}

func (e *Engine) attachWithoutHead() error {
	if e.isMovingToBucket() {
		return e.moveToBucket()
	}
	if err := patiently(e.requireNoLostHead); err != nil {
		return err
	}
	switch {
	case e.opts.Salvage && !e.opts.ReadOnly && e.dir.used && e.dir.owner.bucket() == e.bucketID():
		return e.refillBucket()
	case e.dir.wasInFolder() && e.inFolder():
		return e.errFolderGone()
	case e.dir.used && e.dir.owner.bucket() != "":
		return e.errStoreElsewhere()
	case e.opts.TakeOver && e.inFolder():
		return errs.New(ErrInvalid, "--take-over needs the --bucket to take over")
	case e.opts.TakeOver || e.opts.ReadOnly || e.dir.cluster != nil:
		return errs.New(ErrNotFound, "%s holds no store; check its URL", e.opts.BucketName)
	}
	return e.createStore()
}

// requireNoLostHead explains a bucket that has a store's manifests, and no HEAD.
func (e *Engine) requireNoLostHead(ctx context.Context) error {
	lost, err := e.packs.HasManifests(ctx)
	if err != nil || !lost {
		return err
	}
	return errs.New(ErrDamaged, "%s holds a store that has no HEAD. If it is still being copied there, wait for that. If "+
		"HEAD has been deleted, start with --salvage, which writes it anew", e.opts.BucketName)
}

// refillBucket starts afresh in a bucket that has lost even its manifests, if the journal still has the whole store.
func (e *Engine) refillBucket() error {
	files, err := journal.OpenCopy(e.dir.journalOptions())
	if err != nil {
		return err
	}
	defer files.Close()
	if files.Floor() > 0 {
		return errs.New(ErrDamaged, "%s has lost its HEAD and its manifests, and this data directory has only the recent "+
			"part of the store; put the bucket's objects back from a copy", e.opts.BucketName)
	}
	if e.dir.owner.state().GetEncrypted() && e.opts.Key == nil {
		return errs.New(ErrWrongKey, "this data directory's store is encrypted; pass its key with --key-file")
	}
	if !e.inFolder() && !e.dir.owner.isInPlace() {
		if err := e.requireOwnerStopped(); err != nil {
			return err
		}
	}
	e.opts.Log.Warn("the bucket has lost the store, so it is written again from the data directory")
	return e.createStore()
}

func (e *Engine) errFolderGone() error {
	return errs.New(ErrNotFound, "this data directory's store was in %s, which is missing or holds none; "+
		"put that folder back, or pass where it is now as --bucket", e.dir.path(bucketDir))
}

func (e *Engine) errStoreElsewhere() error {
	if e.dir.owner.bucket() == e.bucketID() {
		return errs.New(ErrNotFound, "%s holds no store, though this data directory's was there; check the URL's endpoint, "+
			"and that any folder is mounted. If its objects have been deleted, put them back, or pass --salvage to write "+
			"them again from this directory", e.opts.BucketName)
	}
	return errs.New(ErrNotFound, "%s holds no store, and this data directory's is in %s; pass that as --bucket, "+
		"or copy all of it there first", e.opts.BucketName, e.dir.owner.where())
}

func (e *Engine) errAnotherStore() error {
	return errs.New(ErrFenced, "%s holds another store than this data directory does, whose bucket is %s; "+
		"to take it over or read it, use an empty data directory", e.opts.BucketName, e.dir.owner.where())
}

// owns reports whether a HEAD was written by this data directory, by one that it is a backup of, or by its cluster.
// A folder that it has never left needs no proof.
func (e *Engine) owns(head packs.Head) bool {
	if isOfCluster(e.dir.cluster, head) {
		return true
	}
	known := e.dir.owner.state()
	switch {
	case head.Journal != e.dir.id.Journal:
		return false
	case e.dir.owner.knows(head.Owner), e.inFolder() && e.dir.owner.inFolder():
		return true
	case head.Generation < known.GetGeneration():
		return e.packs.HeadIsLost() // The newest manifest may be from before this directory's claim.
	}
	return head.Directory != 0 && head.Directory == known.GetDirectory()
}

// refuseDowngrade keeps whoever can write the bucket from passing off a store of their own. Only the
// data directory of a store that has never had a key may give it one.
func (e *Engine) refuseDowngrade(found bool) error {
	switch {
	case !found || e.packs.HasKey():
	case e.dir.used && e.dir.owner.state().GetEncrypted():
		return errs.New(ErrWrongKey, "%s is not encrypted, and this data directory's store is", e.opts.BucketName)
	case !e.dir.used && e.opts.Key != nil && (e.opts.TakeOver || e.opts.ReadOnly):
		return errs.New(ErrWrongKey, "%s is not encrypted; start with no key, which its owner can add later", e.opts.BucketName)
	}
	return nil
}

func patiently(step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), startPatience)
	defer cancel()
	err := step(ctx)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("no answer within %v: %w", startPatience, err)
	}
	return err
}

// inFolder reports whether the bucket is the folder in the data directory.
func (e *Engine) inFolder() bool { return e.opts.Bucket == nil }

// bucketID is the bucket as the owner file has it.
func (e *Engine) bucketID() string {
	if e.inFolder() {
		return bucketDir
	}
	return e.opts.BucketName
}

func (e *Engine) openBucket() (err error) {
	e.cache = cache.Open(e.opts.fs, e.opts.fs.PathJoin(e.dir.root, cacheDir), e.opts.CacheSize)
	e.links = linked.NewCommons(e.cache, e.opts.Memory, e.opts.CacheSize, cmp.Or(e.opts.linkSizes, linked.DefaultSizes), e.opts.now)
	if !e.inFolder() {
		e.packs = e.newStore(e.opts.Bucket, e.opts.BucketName, e.cache)
		return nil
	}
	e.opts.BucketName = e.dir.path(bucketDir)
	e.packs, err = e.openFolder()
	return err
}

func (e *Engine) openFolder() (*packs.Store, error) {
	path := e.dir.path(bucketDir)
	if e.folder = e.opts.folder; e.folder == nil {
		if _, err := e.opts.fs.Stat(path); e.dir.wasInFolder() && errors.Is(err, fs.ErrNotExist) {
			return nil, e.errFolderGone() // an empty one would be in the way of putting it back
		} else if err := e.dir.makeDirs(path); err != nil {
			return nil, errs.New(ErrFailed, "create the bucket's folder: %w", err)
		}
		folder, err := dir.Open(path)
		if err != nil {
			return nil, errs.New(ErrFailed, "open the bucket's folder: %w", err)
		}
		e.folder = folder
	}
	return e.newStore(e.folder, path, nil), nil
}

func (e *Engine) newStore(b backends.Bucket, name string, c *cache.Cache) *packs.Store {
	return packs.New(e.closing, e.packMemory, packs.Options{
		Bucket: b, Name: name, Cache: c, Keys: keyList(e.opts.Key, e.opts.OldKey), PackBytes: e.opts.packBytes,
		Fetches: min(e.opts.Memory>>25, 128), Local: e.readLocal, Fenced: e.fence, Now: e.opts.now, Sightings: e.sightings,
		Format: e.storeFormat,
	})
}

func keyList(keys ...[]byte) [][]byte {
	return slices.DeleteFunc(keys, func(key []byte) bool { return key == nil })
}

func (e *Engine) probe(ctx context.Context) error {
	if e.inFolder() {
		return nil
	} else if err := backends.Probe(ctx, e.opts.Bucket); err != nil {
		return errs.New(ErrBucket, "%s: %w", e.opts.BucketName, err)
	}
	return nil
}

// prepareUnused proves that a bucket with no HEAD can be given this store.
func (e *Engine) prepareUnused(ctx context.Context) error {
	if err := e.packs.RequireUnused(ctx, e.dir.id.Journal); err != nil {
		return err
	}
	return e.probe(ctx)
}

func (e *Engine) createStore() error {
	if err := patiently(e.prepareUnused); err != nil {
		return err
	}
	if !e.dir.used {
		if err := e.dir.create(e.opts.random); err != nil {
			return err
		}
	}
	if err := e.recover(); err != nil {
		return err
	}
	return patiently(e.claim)
}

// resume goes on with a data directory that has been used. It claims last, so that a directory that cannot start
// fences nobody.
func (e *Engine) resume() error {
	if _, err := e.requireResumable(); err != nil {
		return err
	}
	if err := patiently(e.probe); err != nil {
		return err
	}
	if last := e.dir.owner.bucket(); last != "" && last != e.bucketID() {
		if err := e.packs.RequireWhole(e.closing); err != nil {
			return err
		}
	}
	if err := e.awaitLastOwner(); err != nil {
		return err
	}
	standing, err := e.requireResumable() // The owner may have flushed meanwhile.
	if err != nil {
		return err
	}
	if standing == behindBucket {
		if err := e.requireNoLostFiles(); err != nil {
			return err
		}
	}
	if standing == diverged {
		if err := e.dir.keepCopy(&e.opts, 0, e.dir.replica.Committed); err != nil {
			return err
		}
	}
	if err := e.leaveCluster(); err != nil {
		return err
	}
	if standing != holdsBucket {
		e.opts.Log.Warn("the data directory is older than the bucket, so the server goes on from the bucket")
		if err := e.continueFromBucket(); err != nil {
			return err
		}
		if err := e.beginRunFromBucket(); err != nil {
			return err
		}
	}
	if err := e.recover(); err != nil {
		return err
	}
	if e.inFolder() {
		return e.claimFolder()
	}
	return patiently(e.claim)
}

// requireResumable refuses a data directory that must not write to the bucket, whether or not its owner is running.
func (e *Engine) requireResumable() (standing, error) {
	head, _ := e.packs.Head()
	if err := e.requireOwnership(head); err != nil {
		return diverged, err
	}
	standing, err := e.standing()
	if err == nil && standing == diverged && !e.mayDropTail() {
		err = e.errDiverged()
	}
	return standing, err
}

func (e *Engine) requireOwnership(head packs.Head) error {
	d, name := e.dir, e.opts.BucketName
	isCopy := d.owner.isCopy() && !e.inFolder() && d.cluster == nil
	isOlder := head.Generation < d.owner.state().GetGeneration()
	switch {
	case isCopy && e.opts.TakeOver && !isOlder:
		return nil
	case e.owns(head) && isCopy && !e.opts.TakeOver && (!head.Released || !d.owner.state().GetReleased()):
		return e.errIsCopy(name)
	case e.owns(head):
		return nil
	case d.cluster != nil:
		return e.errTakenFromCluster(head)
	case d.owner.bucket() != e.bucketID():
		return errs.New(ErrFenced, "%s is an old copy of this data directory's bucket, or another server has taken it over; "+
			"pass the bucket that it last used, %s", name, d.owner.where())
	case isOlder:
		return errs.New(ErrFenced, "%s has been put back to an old copy; restore its latest objects, pass --read-only to copy "+
			"out what this data directory holds, or take the old copy over from an empty one", name)
	}
	return errs.New(ErrFenced, "a server on %q has taken over %s; pass --read-only to copy out what this data directory "+
		"had not flushed, or start an empty one with --take-over", head.Host, name)
}

func (e *Engine) errIsCopy(sharedBucket string) error {
	return errs.New(ErrFenced, "%s is a copy of a data directory, whose server may be running or may have writes that %s "+
		"lacks; pass --read-only to look at this copy, or --take-over to make it the store's owner", e.dir.root, sharedBucket)
}

// awaitLastOwner returns once no other server can be acknowledging writes, as far as that can be known.
func (e *Engine) awaitLastOwner() error {
	head, _ := e.packs.Head()
	switch d := e.dir; {
	case e.inFolder():
		return nil
	case d.cluster == nil && d.owner.isInPlace() && d.owner.knows(head.Owner):
		return nil // The directory's lock proves that the last process has gone.
	case d.cluster == nil && d.owner.isCopy() && e.opts.TakeOver:
		return e.requestHandOver()
	}
	return e.requireOwnerStopped() // A machine that has booted again cannot be told from a clone of it.
}

// takeOver gives an unused data directory the bucket's store. It claims first, so that the bucket stands still.
func (e *Engine) takeOver() error {
	if err := patiently(e.probe); err != nil {
		return err
	}
	head, _ := e.packs.Head()
	e.dir.id.Journal = head.Journal
	for try := 1; ; try++ {
		if err := e.askOwner(e.opts.TakeOver); err != nil {
			return err
		}
		if err := e.beginRunFromBucket(); err != nil {
			return err
		}
		lost := patiently(e.claimOnce)
		if lost == nil {
			break
		}
		if !errors.Is(lost, ErrFenced) || try == claimTries {
			return lost
		}
		if err := patiently(e.packs.Load); err != nil {
			return err
		}
		if head, _ := e.packs.Head(); head.Journal != e.dir.id.Journal {
			return lost
		}
	}
	e.dir.follow(head.Journal, e.packs.Contents().End)
	if err := e.dir.save(); err != nil {
		return err
	}
	return e.recover()
}

// follow serves another's store from a scratch journal and index, and leaves the data directory unused.
func (e *Engine) follow(head packs.Head) error {
	if err := e.dir.useScratch(); err != nil {
		return err
	}
	e.dir.follow(head.Journal, e.packs.Contents().End)
	return e.recover()
}

// readOwnJournal serves what a used data directory holds, read-only. A replica that holds nothing which the bucket
// lacks serves the bucket's last flush instead.
func (e *Engine) readOwnJournal(head packs.Head) error {
	standing, err := e.standing()
	if err != nil {
		return err
	}
	if e.dir.cluster != nil && e.owns(head) && standing == behindBucket {
		e.dir.synced = journal.Position{}
		return e.follow(head)
	}
	e.deposed = !e.owns(head) || standing != holdsBucket
	if err := e.leaveCluster(); err != nil {
		return err
	}
	return e.recover()
}

// flushed is what the bucket holds of this data directory's history.
func (e *Engine) flushed() packs.Contents {
	if e.deposed {
		return packs.Contents{}
	}
	return e.packs.Contents()
}
