package engine

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// This file is what a caller can say about a disk or a checkpoint: its labels, and how long it is kept.

// Limits of what is said.
const (
	// MaxLabels is how many one disk or checkpoint has, and MaxLabelBytes the length of all their keys and values.
	MaxLabels, MaxLabelBytes = 32, 1024
	// MinInterval is the shortest between periodic checkpoints.
	MinInterval = time.Second
	// MaxTTL is the longest time that anything can be given.
	MaxTTL = 100 * 365 * 24 * time.Hour
)

// Labels are a caller's own. A key is 1 to 63 letters, digits and "._/-", and a value is any text.
type Labels map[string]string

// Match reports whether there is a label for each selector, which is KEY or KEY=VALUE.
func (l Labels) Match(selectors ...string) bool {
	return !slices.ContainsFunc(selectors, func(selector string) bool {
		key, wanted, exact := strings.Cut(selector, "=")
		value, has := l[strings.TrimSpace(key)]
		return !has || exact && value != wanted
	})
}

var labelPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/-]*$`)

// Check returns an ErrInvalid unless the labels can be stored.
func (l Labels) Check() error {
	total := 0
	for key, value := range l {
		if total += len(key) + len(value); len(key) > MaxNameLength || !labelPattern.MatchString(key) {
			return errs.New(ErrInvalid, "%.80q is not a label's key: use 1 to 63 letters, digits and '._/-', starting with a letter or a digit", key)
		} else if !utf8.ValidString(value) {
			return errs.New(ErrInvalid, "the value of label %q is not UTF-8", key)
		}
	}
	if len(l) > MaxLabels || total > MaxLabelBytes {
		return errs.New(ErrInvalid, "a disk or a checkpoint has at most %d labels, of %d bytes in all", MaxLabels, MaxLabelBytes)
	}
	return nil
}

func labelsOf(info *record.Entry) (l Labels) {
	for _, label := range info.GetLabels() {
		if l == nil {
			l = Labels{}
		}
		l[label.GetKey()] = label.GetValue()
	}
	return l
}

// relabel removes some of an entry's labels, and then adds others.
func relabel(info *record.Entry, remove []string, add Labels) error {
	if len(remove)+len(add) == 0 {
		return nil
	}
	all := Labels{}
	maps.Copy(all, labelsOf(info))
	for _, key := range remove {
		key = strings.TrimSpace(key)
		if err := (Labels{key: ""}).Check(); err != nil {
			return err
		}
		delete(all, key)
	}
	maps.Copy(all, add)
	info.Labels = nil
	for _, key := range slices.Sorted(maps.Keys(all)) {
		info.Labels = append(info.Labels, &record.Entry_Label{Key: key, Value: all[key]})
	}
	return all.Check()
}

// expiry is zero for a ttl of zero.
func (c *catalogChange) expiry(ttl time.Duration) (int64, error) {
	if ttl < 0 || ttl > MaxTTL {
		return 0, errs.New(ErrInvalid, "a time to live is from zero, which is for ever, to 100 years")
	} else if ttl == 0 {
		return 0, nil
	}
	return c.now + int64(ttl), nil
}

// mark gives a new entry its labels and its time to live.
func (c *catalogChange) mark(info *record.Entry, labels Labels, ttl time.Duration) (err error) {
	if info.ExpiresUnixNano, err = c.expiry(ttl); err != nil {
		return err
	}
	return relabel(info, nil, labels)
}

// Schedule asks for a checkpoint at intervals, whenever the disk has changed. The zero Schedule asks for none.
type Schedule struct {
	Every time.Duration
	// Keep is how many of those are kept, and KeepFor how long. With neither, they last as other automatic ones do.
	Keep    int
	KeepFor time.Duration
}

func (s Schedule) encode() (*record.Schedule, error) {
	switch {
	case s == Schedule{}:
		return nil, nil
	case s.Every < MinInterval || s.Every > MaxTTL:
		return nil, errs.New(ErrInvalid, "periodic checkpoints need an interval of at least %v", MinInterval)
	case s.Keep < 0 || s.KeepFor < 0 || s.KeepFor > MaxTTL:
		return nil, errs.New(ErrInvalid, "periodic checkpoints are kept in a number, or for a time, from zero up to 100 years")
	}
	return &record.Schedule{EveryNanos: int64(s.Every), Keep: int64(s.Keep), KeepForNanos: int64(s.KeepFor)}, nil
}

func scheduleOf(info *record.Entry) Schedule {
	s := info.GetSchedule()
	return Schedule{time.Duration(s.GetEveryNanos()), int(s.GetKeep()), time.Duration(s.GetKeepForNanos())}
}

// UpdateOptions say what to change. A nil field is left alone.
type UpdateOptions struct {
	Labels       Labels
	RemoveLabels []string
	// TTL is from now, and zero is for ever. Changing it takes the right to remove what it is for.
	TTL *time.Duration
	// These are for a checkpoint.
	Good    *bool
	Message *string
	// This is for a disk.
	Schedule *Schedule
}

// Update changes what is said of a disk or a checkpoint.
func (a *Access) Update(ctx context.Context, ref Ref, opts UpdateOptions) (err error) {
	defer a.audit(&err, "update", ref)
	if ref.Checkpoint == "" && (opts.Good != nil || opts.Message != nil) {
		return errs.New(ErrInvalid, "only a checkpoint has a message, or is marked good, and %s is a disk", ref)
	} else if ref.Checkpoint != "" && opts.Schedule != nil {
		return errs.New(ErrInvalid, "only a disk has periodic checkpoints, and %s is a checkpoint", ref)
	}
	return a.changeCatalog(ctx, mayWrite, journal.Metadata, nil, func(c *catalogChange) error {
		d, err := a.find(ctx, ref, mayWrite)
		if err == nil && opts.TTL != nil {
			_, err = a.findToRemove(ctx, ref)
		} else if err == nil { // a token for a checkpoint may at most branch it
			_, err = a.find(ctx, Ref{Disk: ref.Disk}, mayWrite)
		}
		if err != nil {
			return err
		}
		info := d.copyInfo()
		c.put(info, 0)
		return c.update(ctx, info, opts)
	})
}

func (c *catalogChange) update(ctx context.Context, info *record.Entry, opts UpdateOptions) (err error) {
	if opts.TTL != nil { // from here on it lasts as it was asked to
		info.Periodic, info.Automatic = false, false
		info.ExpiresUnixNano, err = c.expiry(*opts.TTL)
	}
	if opts.Schedule != nil && err == nil {
		info.Schedule, err = opts.Schedule.encode()
	}
	if opts.Message != nil && err == nil {
		info.Message, err = *opts.Message, checkMessage(*opts.Message)
	}
	if opts.Good != nil && *opts.Good {
		c.markGood(ctx, info)
	} else if opts.Good != nil {
		info.Good = false
	}
	if err != nil {
		return err
	}
	return relabel(info, opts.RemoveLabels, opts.Labels)
}
