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
	"github.com/coppicefs/coppice/engine/internal/linked"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file decides, at a start, what a data directory and a bucket are to each other.

const (
	// startPatience bounds each step of a start that waits for the bucket.
	startPatience = 45 * time.Second
	// claimTries allows for an owner that flushes while it is being taken over.
	claimTries = 10
)

// attach opens the bucket and recovers the store.
func (e *Engine) attach() error {
	if err := e.leaveCluster(); err != nil {
		return err
	} else if err := e.openBucket(); err != nil {
		return err
	} else if err := patiently(e.packs.Load); err != nil {
		return err
	}
	head, found := e.packs.Head()
	if err := e.refuseDowngrade(found); err != nil {
		return err
	}
	switch ours := found && e.owns(head); {
	case found && !e.dir.used && e.opts.ReadOnly:
		return e.follow(head)
	case found && !e.dir.used && e.opts.TakeOver:
		return e.takeOver(head)
	case ours && e.opts.ReadOnly:
		return e.recover()
	case ours && e.dir.cluster != nil:
		return e.resumeAlone()
	case ours:
		return e.resume()
	case found && e.dir.used:
		return e.refuseOrRescue(head)
	case found:
		return errs.New(ErrFenced, "%s holds a store that a server on %q owns; pass --take-over to replace that server, "+
			"or --read-only to read beside it", e.opts.BucketName, head.Host)
	case e.dir.wasInFolder() && !e.inFolder() && !e.opts.ReadOnly:
		return e.moveToBucket()
	case e.dir.wasInFolder() && e.inFolder():
		return e.errFolderGone()
	case e.dir.used && e.dir.owner.bucket != "":
		return e.errStoreElsewhere()
	case e.opts.TakeOver || e.opts.ReadOnly:
		return errs.New(ErrNotFound, "%s holds no store; check its URL", e.opts.BucketName)
	}
	return e.createStore()
}

func (e *Engine) errFolderGone() error {
	return errs.New(ErrNotFound, "this data directory's store was in %s, which is missing or holds none; "+
		"put that folder back, or pass where it is now as --bucket", e.dir.path(bucketDir))
}

func (e *Engine) errStoreElsewhere() error {
	return errs.New(ErrNotFound, "%s holds no store, and this data directory's is in %s; pass that as --bucket, "+
		"or copy all of it there first", e.opts.BucketName, e.dir.owner.where(e.dir))
}

func (e *Engine) errAnotherStore() error {
	return errs.New(ErrFenced, "%s holds another store than this data directory does, whose bucket is %s; "+
		"to take it over or read it, use an empty data directory", e.opts.BucketName, e.dir.owner.where(e.dir))
}

// owns reports whether a HEAD is this data directory's. A folder that it has never left needs no proof.
func (e *Engine) owns(head packs.Head) bool {
	_, ofCluster := termOf(e.dir.cluster, head)
	return ofCluster || head.Journal == e.dir.id.Journal && (e.dir.owner.knows(head.Owner) || e.inFolder() && e.dir.owner.inFolder())
}

// refuseDowngrade keeps whoever can write the bucket from passing off a store of their own. Only the
// data directory of a store that has never had a key may give it one.
func (e *Engine) refuseDowngrade(found bool) error {
	switch {
	case !found || e.packs.HasKey():
	case e.dir.used && e.dir.owner.encrypted:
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
	})
}

func keyList(keys ...[]byte) [][]byte {
	return slices.DeleteFunc(keys, func(key []byte) bool { return key == nil })
}

func (e *Engine) fence(reason error) {
	if deposed := e.confirm(); deposed != nil { // it was a mere failover, and clients go on elsewhere
		e.beginClose(deposed)
		return
	}
	e.opts.Log.Error("writes have stopped; what had not been flushed stays in this data directory", "error", reason)
	e.journal.Stop(reason)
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

// resume claims last, so that a copy of the data directory that cannot start fences nobody.
func (e *Engine) resume() error {
	if err := patiently(e.probe); err != nil {
		return err
	}
	if last := e.dir.owner.bucket; last != "" && last != e.bucketID() {
		if err := e.packs.RequireWhole(e.closing); err != nil {
			return err
		}
	}
	if err := e.recover(); err != nil {
		return err
	}
	if e.inFolder() && e.dir.owner.bucket == bucketDir && !e.packs.NeedsNewKey() {
		e.packs.Keep() // the data directory's lock keeps others out, and this works on a full host disk
		return nil
	}
	return patiently(e.claim)
}

// claim swaps HEAD to a new token. That fences any other server, and any request that an earlier run
// still has on its way. Either may get in first.
func (e *Engine) claim(ctx context.Context) error {
	for try := 1; ; try++ {
		head, _ := e.packs.Head()
		token, err := e.dir.owner.draw(head.Owner)
		if err != nil {
			return err
		}
		lost := e.packs.Claim(ctx, e.dir.id.Journal, token)
		if lost == nil {
			return e.dir.owner.confirm(token, e.bucketID(), e.packs.HasKey())
		} else if !errors.Is(lost, ErrFenced) || try == claimTries {
			return lost
		} else if err := e.packs.Load(ctx); err != nil {
			return err
		} else if !e.mayClaimAgain() {
			return lost
		}
	}
}

// mayClaimAgain judges a HEAD that got in first. Once the journal is open, it must be from a late
// request of this directory's own. A flush that the index lacks comes from a running copy.
func (e *Engine) mayClaimAgain() bool {
	head, _ := e.packs.Head()
	if e.journal == nil {
		return head.Journal == e.dir.id.Journal
	}
	return e.owns(head) && e.journalMeetsBucket() && e.packs.Contents().End.Byte <= e.index.Applied().GetEnd().GetByte()
}

func (e *Engine) takeOver(head packs.Head) error {
	e.dir.id.Journal = head.Journal
	err := patiently(func(ctx context.Context) error {
		if err := e.probe(ctx); err != nil {
			return err
		}
		return e.claim(ctx)
	})
	if err != nil {
		return err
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

// refuseOrRescue handles a data directory that does not own the bucket's store.
func (e *Engine) refuseOrRescue(head packs.Head) error {
	switch {
	case head.Journal != e.dir.id.Journal:
		return e.errAnotherStore()
	case !e.opts.ReadOnly && e.dir.owner.bucket != e.bucketID() && e.dir.cluster == nil:
		return errs.New(ErrFenced, "%s is an old copy of this data directory's bucket, or another server has taken it over; "+
			"pass the bucket that it last used, %s", e.opts.BucketName, e.dir.owner.where(e.dir))
	case !e.opts.ReadOnly:
		return errs.New(ErrFenced, "a server on %q has taken over %s, or it has been put back to an old copy; pass --read-only "+
			"to copy out what this data directory had not flushed, or take the store over from an empty one", head.Host, e.opts.BucketName)
	}
	e.deposed = true
	return e.recover()
}

// flushed is what the bucket holds of this data directory's history.
func (e *Engine) flushed() packs.Contents {
	if e.deposed {
		return packs.Contents{}
	}
	return e.packs.Contents()
}
