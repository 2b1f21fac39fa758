package catalog

import (
	"context"
	"time"
	"unicode/utf8"

	"github.com/coppicefs/coppice/engine/internal/auth"
	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// This file sets what a caller can say about a disk or a checkpoint, such as how long it is kept.

const (
	// MaxMessageLength is the most bytes in a checkpoint's message.
	MaxMessageLength = 1024
	// MinInterval is the shortest time between periodic checkpoints.
	MinInterval = time.Second
	// MaxTTL is the longest time to live that anything can be given.
	MaxTTL = 100 * 365 * 24 * time.Hour
)

// CheckMessage returns an ErrInvalid unless a checkpoint can have a message.
func CheckMessage(message string) error {
	if len(message) > MaxMessageLength || !utf8.ValidString(message) {
		return errs.New(errs.ErrInvalid, "a message is at most %d bytes of UTF-8", MaxMessageLength)
	}
	return nil
}

// Expiry returns when something expires that is given a time to live now. Zero is for ever, in both.
func (ch *Change) Expiry(ttl time.Duration) (unixNano int64, err error) {
	switch {
	case ttl < 0 || ttl > MaxTTL:
		return 0, errs.New(errs.ErrInvalid, "a time to live is from zero, which is for ever, to 100 years")
	case ttl == 0:
		return 0, nil
	}
	return ch.Now + int64(ttl), nil
}

// Mark gives a new entry its labels and its time to live.
func (ch *Change) Mark(info *record.Entry, labels Labels, ttl time.Duration) (err error) {
	info.ExpiresUnixNano, err = ch.Expiry(ttl)
	if err != nil {
		return err
	}
	return Relabel(info, nil, labels)
}

// Schedule asks for a checkpoint at intervals, whenever the disk has changed. The zero Schedule asks for none.
type Schedule struct {
	Every time.Duration
	// Keep is how many of those checkpoints are kept, and KeepFor how long. With neither, they last as other automatic
	// checkpoints do.
	Keep    int
	KeepFor time.Duration
}

func (s Schedule) encode() (*record.Schedule, error) {
	switch {
	case s == Schedule{}:
		return nil, nil
	case s.Every < MinInterval || s.Every > MaxTTL:
		return nil, errs.New(errs.ErrInvalid, "periodic checkpoints need an interval of at least %v", MinInterval)
	case s.Keep < 0 || s.KeepFor < 0 || s.KeepFor > MaxTTL:
		return nil, errs.New(errs.ErrInvalid,
			"the number of periodic checkpoints to keep must not be negative, "+
				"and the time must be from zero to 100 years")
	}
	return &record.Schedule{EveryNanos: int64(s.Every), Keep: int64(s.Keep), KeepForNanos: int64(s.KeepFor)}, nil
}

// ScheduleOf returns a disk's schedule.
func ScheduleOf(info *record.Entry) Schedule {
	s := info.GetSchedule()
	return Schedule{
		Every: time.Duration(s.GetEveryNanos()), Keep: int(s.GetKeep()), KeepFor: time.Duration(s.GetKeepForNanos()),
	}
}

// UpdateOptions say what to change. A nil field is left alone.
type UpdateOptions struct {
	Labels       Labels
	RemoveLabels []string
	// TTL is from now, and zero is for ever. Changing it takes the right to remove the disk or the checkpoint.
	TTL *time.Duration
	// Good and Message are for a checkpoint.
	Good    *bool
	Message *string
	// Schedule is for a disk.
	Schedule *Schedule
}

// Update changes what is said of a disk or a checkpoint.
func (c *Catalog) Update(ctx context.Context, caller *auth.Caller, ref vfs.Ref, opts UpdateOptions) error {
	if ref.Checkpoint == "" && (opts.Good != nil || opts.Message != nil) {
		return errs.New(errs.ErrInvalid, "only a checkpoint has a message, or is marked good, and %s is a disk", ref)
	}
	if ref.Checkpoint != "" && opts.Schedule != nil {
		return errs.New(errs.ErrInvalid, "only a disk has periodic checkpoints, and %s is a checkpoint", ref)
	}
	return c.Change(ctx, caller, Request{Right: auth.MayWrite, Priority: journal.Metadata}, func(ch *Change) error {
		e, err := c.Find(ctx, caller, ref, auth.MayWrite)
		if err != nil {
			return err
		}
		if opts.TTL != nil {
			_, err = c.findToRemove(ctx, caller, ref)
		} else { // The token must cover the whole disk, since a token for one checkpoint may at most branch it.
			_, err = c.Find(ctx, caller, vfs.Ref{Disk: ref.Disk}, auth.MayWrite)
		}
		if err != nil {
			return err
		}
		return ch.update(ctx, ch.Edit(e), opts)
	})
}

func (ch *Change) update(ctx context.Context, info *record.Entry, opts UpdateOptions) (err error) {
	if opts.TTL != nil { // From here on it lasts as long as it was asked to, whoever made it.
		info.Periodic, info.Automatic = false, false
		info.ExpiresUnixNano, err = ch.Expiry(*opts.TTL)
		if err != nil {
			return err
		}
	}
	if opts.Schedule != nil {
		info.Schedule, err = opts.Schedule.encode()
		if err != nil {
			return err
		}
	}
	if opts.Message != nil {
		if err := CheckMessage(*opts.Message); err != nil {
			return err
		}
		info.Message = *opts.Message
	}
	switch {
	case opts.Good == nil:
	case *opts.Good:
		ch.MarkGood(ctx, info)
	default:
		info.Good = false
	}
	return Relabel(info, opts.RemoveLabels, opts.Labels)
}
