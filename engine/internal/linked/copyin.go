package linked

import (
	"cmp"
	"context"
	"errors"

	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file copies objects' bytes into a tree.

// CopyIn copies a file's remote bytes in a span. Once none is left, the file has no source.
func (ld *Loader) CopyIn(ctx context.Context, ino filesys.Ino, from, to int64) error {
	return ld.copyInFrom(ctx, ino, nil, from, to)
}

// copyInFrom is like CopyIn, but reads from spare, another object that the file starts with, unless that is nil.
func (ld *Loader) copyInFrom(ctx context.Context, ino filesys.Ino, spare *record.Plain, from, to int64) error {
	tree, stream := ld.tree(), &Stream{}
	var buffer []byte
	for {
		var source *record.Source
		var next filesys.Extent
		if err := tree.Read(func(view filesys.View) (err error) {
			source, next, err = linkfs.NextRemote(view, ino, from)
			return err
		}); err != nil || source == nil {
			return err
		}
		if !next.Remote || next.From >= to {
			return ld.dropUnusedSource(ctx, ino)
		}
		object := cmp.Or(spare, source.GetObject())
		if buffer == nil {
			buffer = make([]byte, min(chunkSize, object.GetSize()))
		}
		p := buffer[:min(int64(len(buffer)), chunkSize-next.From%chunkSize, object.GetSize()-next.From)]
		err := ld.link.readInOrder(ctx, stream, object, p, next.From)
		if errors.Is(err, ErrGone) && !ld.hasSource(ino, source.GetObject()) {
			continue
		}
		if err != nil {
			return err
		}
		stored := false
		if err := tree.Edit(ctx, Change{Bytes: int64(len(p))}, func(t *filesys.Txn) error {
			now, err := linkfs.Source(t.View, ino)
			stored = linkfs.IDOf(now.GetObject()) == linkfs.IDOf(source.GetObject())
			if !stored {
				return err
			}
			return linkfs.CopyIn(t, ino, next.From, p)
		}); err != nil {
			return err
		}
		if stored {
			from = next.From + int64(len(p))
		}
	}
}

func (ld *Loader) hasSource(ino filesys.Ino, object *record.Plain) bool {
	source, err := get(ld.tree(), func(view filesys.View) (*record.Source, error) { return linkfs.Source(view, ino) })
	return err != nil || linkfs.IDOf(source.GetObject()) == linkfs.IDOf(object)
}

func (ld *Loader) dropUnusedSource(ctx context.Context, ino filesys.Ino) error {
	return ld.tree().Edit(ctx, Change{}, func(t *filesys.Txn) error {
		source, next, err := linkfs.NextRemote(t.View, ino, 0)
		if err != nil || source == nil || next.Remote {
			return err
		}
		if provisional, err := linkfs.ProvisionalObject(t.View, ino); err != nil || provisional != nil {
			return err
		}
		linkfs.SetSource(t, ino, nil)
		return nil
	})
}

func (ld *Loader) copyInAll(ctx context.Context, ino filesys.Ino) error {
	return ld.CopyIn(ctx, ino, 0, filesys.MaxFileSize)
}

// BeforeWrite copies a small object into the tree. It fails only if the object has gone, since writes go on while the
// bucket is down.
func (ld *Loader) BeforeWrite(ctx context.Context, ino filesys.Ino) error {
	source, _ := get(ld.tree(), func(view filesys.View) (*record.Source, error) { return linkfs.Source(view, ino) })
	l, object := ld.link, source.GetObject()
	if source == nil || object.GetSize() > l.sizes.CopyUp {
		return nil
	}
	if l.bucket.readError() != nil && !l.cache.Has(l.chunked(object).ChunkName(0)) {
		return nil
	}
	if err := ld.copyInAll(ctx, ino); errors.Is(err, ErrGone) {
		return err
	}
	return nil
}

// Materialize gives the tree all that it shows of the bucket. Whatever it is given has a higher inode number
// than what it had, so one pass does.
func (ld *Loader) Materialize(ctx context.Context) error {
	const batch = 16
	for after := filesys.Ino(0); ; {
		inodes, err := get(ld.tree(), func(view filesys.View) ([]filesys.Ino, error) {
			return view.Inodes(after, batch)
		})
		if err != nil || len(inodes) == 0 {
			return err
		}
		failures, err := ld.describeAll(ctx, inodes)
		err = cmp.Or(err, cmp.Or(failures...))
		if err == nil {
			err = inParallel(len(inodes), func(i int) error { return ld.materialize(ctx, inodes[i]) })
		}
		after = inodes[len(inodes)-1]
		if err != nil {
			return err
		}
	}
}

func (ld *Loader) materialize(ctx context.Context, ino filesys.Ino) error {
	s, err := get(ld.tree(), func(view filesys.View) (linkfs.InodeState, error) { return linkfs.StateOf(view, ino) })
	switch {
	case err != nil || s.Source == nil || s.Links == 0 || s.Source.GetListed():
		return err
	case s.IsDir():
		return ld.list(ctx, ino, 0)
	}
	return withPath(s, ld.copyInAll(ctx, ino))
}
