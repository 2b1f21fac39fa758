package engine

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/coppicefs/coppice/engine/internal/index"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/packs"
	"github.com/coppicefs/coppice/engine/internal/replica"
	"github.com/coppicefs/coppice/engine/internal/tree"
	"github.com/coppicefs/coppice/internal/errs"
)

// A follower's engine has no catalog and no trees of its own. It gives its index the leader's commits, and
// learns from the bucket what its journal may let go of.

// logSlack is how much of the flushed journal stays in the log, so that a replica which was away for a
// moment keeps its index. A start reads all of the log.
const logSlack = 256 << 20

// standBy returns when the node is elected.
func (e *Engine) standBy(ctx context.Context) (*replica.Term, error) {
	if err := e.openStandby(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	e.background.Go(func() { cancel(e.followBucket(ctx)) })
	for retiring := e.replica.retiring; ; {
		if term := e.group.Elected(); term != nil {
			return term, nil
		} else if _, err := e.followLog(e.group.ReplayCommits); err != nil {
			return nil, err
		}
		e.group.SetEligible(retiring.Err() == nil)
		select {
		case <-e.group.News():
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (e *Engine) openStandby(ctx context.Context) error {
	e.trees = tree.NewStore((*dataLog)(e), e.opts.nodeCacheBytes())
	if err := e.openBucket(); err != nil {
		return err
	} else if last := e.replica.bucket; last != nil {
		e.packs.Inherit(last)
	}
	if _, loaded := e.packs.Head(); !loaded || !e.group.Reaches(e.flushed().Position.Byte) {
		patient, cancel := context.WithTimeout(ctx, startPatience)
		defer cancel()
		if err := e.packs.Follow(patient, e.admitHead(anyTerm)); err != nil {
			return err
		}
	}
	if e.opts.Key != nil && !e.packs.HasKey() {
		return errs.New(ErrWrongKey, "%s is not encrypted, and a cluster's store keeps the kind of key that it was founded with", e.opts.BucketName)
	} else if !e.group.Reaches(e.flushed().Position.Byte) {
		return errs.New(ErrDamaged, "%s is older than the cluster's journal; restore the bucket's latest objects", e.opts.BucketName)
	}
	_ = e.dir.ballast.Hold() // a full host disk must not stop a start

	if err := e.openIndex(); err != nil {
		return err
	} else if at := e.index.Applied().GetPosition(); at != nil && !e.group.Reaches(at.GetByte()) {
		return fmt.Errorf("%w: it is older than the log", index.ErrCorrupt)
	}
	return nil
}

// followLog gives the index the commits that it lacks, and returns what follows them.
func (e *Engine) followLog(replay func(after int64, to journal.Replayer) error) (*tail, error) {
	e.commitMu.Lock()
	defer e.commitMu.Unlock()
	found, _, err := e.startOfTail()
	if err != nil {
		return nil, err
	} else if err := replay(found.position.Byte, found); err != nil {
		return nil, err
	}
	return found, e.absorb(found)
}

// followBucket returns only what ends the standby.
func (e *Engine) followBucket(ctx context.Context) error {
	tick := time.NewTicker(flushInterval)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
		case <-ctx.Done():
			return nil
		}
		if e.index.Applied().GetPosition().GetByte() > e.flushed().Position.Byte || e.replica.Leader().Name == "" {
			if err := e.packs.Follow(ctx, e.admitHead(anyTerm)); errors.Is(err, ErrFenced) || errors.Is(err, ErrWrongKey) {
				return err
			}
		}
		e.fitHost(true)
		e.replica.noteRoom(e)
		_ = e.finishCounting(ctx) // what a follower cannot count waits until it leads
		e.trees.Trim(e.opts.nodeCacheBytes() / 4)
	}
}

// releaseLog is Trim in a cluster. The index of a follower may be behind the bucket.
func (e *Engine) releaseLog(before int64) error {
	held := min(e.flushed().Position.Byte, e.index.Applied().GetPosition().GetByte())
	return e.group.Release(min(held, max(before, held-logSlack)), before)
}

// A cluster's HEAD is owned by its id, and after the first election by that and a term. So a leader
// takes it from any earlier one and from no later one, and a take-over fences them all.

const anyTerm = 1<<64 - 1

func (e *Engine) ownerToken(term uint64) string {
	return fmt.Sprintf("%s/%d", e.group.Cluster().GetId(), term)
}

// termOf reports whether a HEAD is a cluster's, and which of its terms claimed it.
func termOf(c *replica.Cluster, head packs.Head) (term uint64, ours bool) {
	id, number, _ := strings.Cut(head.Owner, "/")
	term, _ = strconv.ParseUint(number, 10, 64)
	return term, c != nil && id == c.GetId() && uint32(head.Journal) == c.GetJournal()
}

func (e *Engine) errNotTheClusters() error {
	return errs.New(ErrFenced, "%s holds another store than this cluster's; check --bucket and --data", e.opts.BucketName)
}

func (e *Engine) errTakenFromCluster(head packs.Head) error {
	return errs.New(ErrFenced, "a server on %q has taken over %s from this cluster; to copy out what the cluster had "+
		"not flushed, start a replica with --alone --read-only", head.Host, e.opts.BucketName)
}

func (e *Engine) admitHead(term uint64) func(packs.Head) error {
	return func(head packs.Head) error {
		switch theirs, ours := termOf(e.group.Cluster(), head); {
		case head.Journal != e.dir.id.Journal:
			return e.errNotTheClusters()
		case !ours:
			return e.errTakenFromCluster(head)
		case theirs > term:
			return errs.New(ErrFenced, "a later leader has claimed %s", e.opts.BucketName)
		}
		return nil
	}
}
