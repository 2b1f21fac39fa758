package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

// directory is the part of a Fleet that only the directory's cluster runs.
type directory struct {
	f    *Fleet
	ctx  context.Context
	stop context.CancelFunc

	names    nameLocks // a tenant's is held while its placement is read and changed, and comes before changing
	changing lock
	written  atomic.Pointer[message.View]
	changed  signal
	loads    loadCache
	jobs     sync.Map // the names of the jobs that are running
}

func (f *Fleet) startDirectory(view *message.View) {
	d := &directory{f: f, changing: newLock(), changed: newSignal()}
	d.ctx, d.stop = context.WithCancel(f.ctx)
	d.written.Store(view)
	f.directory.Store(d)
	f.spawn(d.run)
}

// latest returns the view as it was last written. Nobody else may be told of it, or act on it, before a publish.
func (d *directory) latest() *message.View { return d.written.Load() }

// errUnchanged is what an edit returns if the view needs no change.
var errUnchanged = errors.New("unchanged")

// change edits a copy of the view that has the next revision, and publishes it.
func (d *directory) change(ctx context.Context, edit func(*message.View) error) error {
	if err := d.write(ctx, edit); ignore(errUnchanged, err) != nil {
		return err
	}
	if _, err := d.publish(ctx); err != nil {
		return fmt.Errorf("the directory has recorded the change, which takes effect once it is flushed: %w", err)
	}
	return nil
}

func (d *directory) write(ctx context.Context, edit func(*message.View) error) error {
	if err := d.changing.acquire(ctx); err != nil {
		return err
	}
	defer d.changing.release()
	if d.ctx.Err() != nil {
		return errs.New(engine.ErrUnavailable, "the directory has stopped")
	}
	view := proto.CloneOf(d.latest())
	view.Revision++
	if err := edit(view); err != nil {
		return err
	}
	if err := d.f.records.write(directoryFile, &message.Membership{Format: recordsFormat, View: view}); err != nil {
		return err
	}
	d.written.Store(view)
	d.changed.send()
	return nil
}

// publish flushes the latest view if that has yet to be done, has this cluster adopt it, and returns it. From there
// it spreads with every call.
func (d *directory) publish(ctx context.Context) (*message.View, error) {
	view, adopted := d.latest(), d.f.membership.Load().GetView()
	if adopted.GetFleet() == view.GetFleet() && adopted.GetRevision() >= view.GetRevision() {
		return view, nil
	}
	if err := d.f.records.flush(ctx); err != nil {
		return nil, err
	}
	if err := d.f.enter(ctx, view.GetDirectory(), view); err != nil {
		return nil, err
	}
	if err := d.f.adopt(ctx, view); err != nil {
		return nil, err
	}
	gone := slices.DeleteFunc(slices.Clone(adopted.GetMembers()), func(m *message.Member) bool {
		return view.Member(m.GetId()) != nil
	})
	d.f.spawn(func() { d.f.tell(d.ctx, append(gone, view.GetMembers()...), &message.Greet{Region: d.f.opts.Region}) })
	return view, nil
}

// run keeps a job running for each thing that the view shows to be unfinished.
func (d *directory) run() {
	for {
		var view *message.View
		if d.f.retry(d.ctx, "flush the fleet's directory", func() (err error) {
			view, err = d.publish(d.ctx)
			return err
		}) != nil {
			return
		}
		for _, move := range view.GetMoves() {
			d.startJob("follow move", move.GetGeneration(), func() error { return d.awaitMove(d.ctx, move) })
		}
		for _, m := range view.GetMembers() {
			if m.Joining() {
				d.startJob("add cluster", m.GetId(), func() error { return d.resumeJoin(m.GetId()) })
			} else if m.Draining() {
				d.startJob("drain cluster", m.GetId(), func() error { return d.drain(m.GetId()) })
			}
		}
		select {
		case <-d.changed:
		case <-d.ctx.Done():
			return
		}
	}
}

// startJob repeats an attempt in the background until it succeeds, unless that job is running already.
func (d *directory) startJob(activity string, id uint64, attempt func() error) {
	name := fmt.Sprint(activity, " ", id)
	if _, running := d.jobs.LoadOrStore(name, true); running {
		return
	}
	d.f.spawn(func() {
		_ = d.f.retry(d.ctx, name, attempt)
		d.jobs.Delete(name)
		d.changed.send() // The same job may be wanted again by now.
	})
}

// noteRegion records the region that a member's server was started with.
func (d *directory) noteRegion(ctx context.Context, id uint64, region string) error {
	if m := d.latest().Member(id); m == nil || m.GetRegion() == region {
		return nil
	}
	return d.changeMember(ctx, id, func(m *message.Member) { m.Region = region })
}

// changeMember edits a member, if it still is one.
func (d *directory) changeMember(ctx context.Context, id uint64, edit func(*message.Member)) error {
	return d.change(ctx, func(view *message.View) error {
		m := view.Member(id)
		if m == nil {
			return errUnchanged
		}
		edit(m)
		return nil
	})
}

func memberNamed(view *message.View, name string) (*message.Member, error) {
	m := view.MemberNamed(name)
	if m == nil || m.Joining() {
		return nil, errs.New(engine.ErrNotFound, "the fleet has no cluster %.80q", name)
	}
	return m, nil
}
