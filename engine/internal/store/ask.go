package store

import (
	"context"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is how a server that is starting asks the store's owner before it claims the bucket. handover.go is the
// owner's side.

const (
	// questionInterval is how often the question is written again. Some providers allow one write a second to a key.
	questionInterval = time.Second
	// answerPollInterval is how often the asker reads the answer and HEAD.
	answerPollInterval = 200 * time.Millisecond
	// cleanUpTimeout bounds a request that only tidies up.
	cleanUpTimeout = 2 * time.Second
)

// inquiry is the state of one start's questions.
type inquiry struct {
	store          *Store
	question       *record.Question
	lastSeen       uint64    // the id of the answer that was last read, which may be from before this start
	lastSignOfLife time.Time // when the owner last showed that it runs
	flushes        int       // how often HEAD has changed since the first question
}

// requireOwnerStopped returns once the owner has released the store, or has been silent for Options.TakeOverWait. It
// fails if the owner answers.
func (s *Store) requireOwnerStopped() error { return s.askOwner(false) }

// requestHandOver returns once the owner has released the store, or has been silent for Options.TakeOverWait.
func (s *Store) requestHandOver() error { return s.askOwner(true) }

// askOwner questions the owner until it has released the store or has been silent for long enough. It leaves the latest
// HEAD loaded.
func (s *Store) askOwner(handOver bool) error {
	head, _ := s.packs.Head()
	if head.Released {
		return nil
	}
	if s.opts.TakeOverWait < 0 {
		s.opts.Log.Warn("--take-over-wait is 0s, so the store's last owner is not asked. If it is running, whatever "+
			"it has not flushed stays in its data directory", "host", head.Host)
		return nil
	}
	s.opts.Log.Info("asking the store's last owner before claiming the bucket", "host", head.Host,
		"silence_allowed", s.opts.TakeOverWait)
	q := &inquiry{store: s, question: &record.Question{Asker: s.askerID, HandOver: handOver}}
	defer q.cleanUp()
	if err := withStartTimeout(q.begin); err != nil {
		return err
	}
	for began, asked := time.Now(), time.Now(); ; {
		if !s.life.Await(time.After(min(answerPollInterval, s.opts.TakeOverWait)), nil) {
			return errs.New(errs.ErrBucket, "the server stopped while it was asking the last owner of %s",
				s.opts.BucketName)
		}
		silence := time.Since(q.lastSignOfLife) // Time that a slow request takes below does not count.
		lastSignOfLife := q.lastSignOfLife
		if err := withStartTimeout(q.listen); err != nil {
			return err
		}
		head, _ := s.packs.Head()
		switch {
		case head.Released:
			s.opts.Log.Info("the store's owner has released it", "host", head.Host)
			return nil
		case q.lastSignOfLife.Equal(lastSignOfLife) && silence >= s.opts.TakeOverWait:
			s.opts.Log.Warn("the store's last owner does not answer; whatever it had not flushed stays in its data "+
				"directory", "host", head.Host)
			return nil
		case q.question.GetHeard() == 0 && q.flushes > 1 && time.Since(began) >= s.opts.TakeOverWait:
			return errs.New(errs.ErrFenced, "a server on %q is writing to %s, and cannot hand it over, because it "+
				"runs release 1 or has this bucket for one of its tenants; stop it first, so that none of its writes "+
				"is lost", head.Host, s.opts.BucketName)
		case time.Since(asked) >= min(questionInterval, s.opts.TakeOverWait/2):
			asked = time.Now()
			if err := withStartTimeout(q.ask); err != nil {
				return err
			}
		}
	}
}

func (q *inquiry) begin(ctx context.Context) error {
	stale, err := q.store.packs.Answer(ctx)
	if err != nil {
		return err
	}
	err = q.ask(ctx)
	q.lastSeen, q.lastSignOfLife = stale.GetId(), time.Now()
	return err
}

func (q *inquiry) ask(ctx context.Context) error {
	q.question.Number++
	return q.store.packs.Ask(ctx, q.question)
}

// listen looks for signs of life. An answer to another asker is one too.
func (q *inquiry) listen(ctx context.Context) error {
	s := q.store
	answer, err := s.packs.Answer(ctx)
	if err != nil {
		return err
	}
	if answer.GetId() != 0 && answer.GetId() != q.lastSeen {
		q.lastSeen, q.question.Heard, q.lastSignOfLife = answer.GetId(), answer.GetId(), time.Now()
	}
	if answer.GetAsker() == q.question.GetAsker() {
		if err := q.judge(answer); err != nil {
			return err
		}
	}

	moved, err := s.packs.MovedOn(ctx)
	if err != nil || !moved {
		return err
	}
	q.flushes, q.lastSignOfLife = q.flushes+1, time.Now()
	before, _ := s.packs.Head()
	if err := s.packs.Load(ctx); err != nil {
		return err
	}
	if head, found := s.packs.Head(); !found || head.Journal != before.Journal {
		return errs.New(errs.ErrBucket, "the HEAD of %s was removed or replaced during this start; try again",
			s.opts.BucketName)
	}
	return nil
}

// judge returns the error, if any, that the owner's answer means for this start.
func (q *inquiry) judge(answer *record.Answer) error {
	name := q.store.opts.BucketName
	switch {
	case !q.question.GetHandOver():
		return errs.New(errs.ErrFenced, "a server on %q is running on %s, and this one would fence it; stop that "+
			"server first, pass --read-only to read beside it, or start an empty data directory with --take-over to "+
			"have it hand the store over", answer.GetHost(), name)
	case answer.GetRefusal() != "":
		return errs.New(errs.ErrFenced, "the server on %q cannot hand %s over: %s. Put that right and try again, or "+
			"pass --take-over-wait 0s to go on without what it has not flushed", answer.GetHost(), name,
			answer.GetRefusal())
	}
	return nil
}

// cleanUp deletes the question and the answer. It ignores failures, since messages that are left over do no harm.
func (q *inquiry) cleanUp() {
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
	defer cancel()
	_ = q.store.packs.DeleteMessages(ctx)
}
