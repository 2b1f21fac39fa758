package engine

import (
	"cmp"
	"context"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/journal"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

// MaxMessageLength is the most bytes in a checkpoint's message.
const MaxMessageLength = 1024

// CheckpointOptions describe a new checkpoint.
type CheckpointOptions struct {
	// Name defaults to one that the store has never used.
	Name    string
	Message string
	// Good marks the state as one to roll back to.
	Good   bool
	Labels Labels
	// TTL is how long it is kept, unless it is in use or its disk's last good one. Zero is for ever.
	TTL time.Duration
	// IfChanged returns the previous checkpoint if nothing has changed since. That keeps its name and its message,
	// takes the labels and any good mark, and lasts at least as long as it or a new one would.
	IfChanged bool
}

// Checkpoint saves a disk's present state. It holds every write that returned before the call.
func (a *Access) Checkpoint(ctx context.Context, disk string, opts CheckpointOptions) (made Checkpoint, err error) {
	defer func() {
		if made.Reused {
			a.auditRead(&err, "checkpoint", made.Ref)
		} else {
			a.audit(&err, "checkpoint", Ref{Disk: disk, Checkpoint: made.Ref.Checkpoint})
		}
	}()
	if opts.Name != "" {
		if err := CheckName(opts.Name); err != nil {
			return made, err
		}
	}
	if err := checkMessage(opts.Message); err != nil {
		return made, err
	}
	resume, err := a.gatherWrites(ctx, Ref{Disk: disk}, mayWrite)
	if err != nil {
		return made, err
	}
	defer resume()
	err = a.changeCatalog(ctx, mayWrite, journal.UserData, nil, func(c *catalogChange) error {
		d, err := a.find(ctx, Ref{Disk: disk}, mayWrite)
		if err != nil {
			return err
		}
		var info *record.Entry
		same := c.sameAs(d)
		if opts.IfChanged && same != nil && d.mayReuse(same, opts) {
			info, err = c.reuse(ctx, same, opts)
		} else if d.checkpoints[opts.Name] != nil {
			return errs.New(ErrExists, "checkpoint %s already exists", Ref{Disk: disk, Checkpoint: opts.Name})
		} else {
			info = c.checkpoint(d, "c")
			info.Name, info.Message, info.Good = cmp.Or(opts.Name, info.GetName()), opts.Message, opts.Good
			err = c.mark(info, opts.Labels, opts.TTL)
		}
		c.after = func() {
			made = a.describeCheckpoint(c.byID[info.GetId()])
			made.Reused = c.byID[info.GetId()] == same
		}
		return err
	})
	return made, err
}

func checkMessage(message string) error {
	if len(message) > MaxMessageLength || !utf8.ValidString(message) {
		return errs.New(ErrInvalid, "a message is at most %d bytes of UTF-8", MaxMessageLength)
	}
	return nil
}

// validText cuts text to a length, and drops whatever is not UTF-8.
func validText(text string, most int) string {
	return strings.ToValidUTF8(text[:min(len(text), most)], "")
}

// sameAs returns the disk's own checkpoint that it has not changed since, if there is one.
func (c *catalog) sameAs(d *entry) *entry {
	parent := c.byID[d.info.Load().GetParent()]
	if parent == nil || d.edited.Load() || parent.info.Load().GetDisk() != d.id() || !sameAncestors(parent.info.Load(), d.info.Load()) {
		return nil
	}
	return parent
}

// mayReuse is false if a good mark would not make the checkpoint the last good one, or if it would have to
// last both by a schedule's rule and by a time.
func (d *entry) mayReuse(checkpoint *entry, opts CheckpointOptions) bool {
	if opts.Good && d.lastGood() != nil && d.lastGood().id() > checkpoint.id() {
		return false
	}
	return opts.TTL == 0 || !checkpoint.info.Load().GetPeriodic()
}

// reuse has a checkpoint stand for one that was asked for.
func (c *catalogChange) reuse(ctx context.Context, checkpoint *entry, opts CheckpointOptions) (*record.Entry, error) {
	info := checkpoint.copyInfo()
	expires, err := c.expiry(opts.TTL)
	if was := info.GetExpiresUnixNano(); expires == 0 || was != 0 && was < expires {
		info.ExpiresUnixNano = expires
	}
	if opts.Good {
		c.markGood(ctx, info)
	}
	if expires == 0 { // otherwise it must still outlast its time as a merge's base
		info.Automatic, info.Periodic = false, false
	}
	if err = cmp.Or(err, relabel(info, nil, opts.Labels)); !proto.Equal(info, checkpoint.info.Load()) {
		c.put(info, 0)
	}
	return info, err
}

// automatic adds a checkpoint that nobody asked for.
func (c *catalogChange) automatic(d *entry, prefix, message string) *record.Entry {
	info := c.checkpoint(d, prefix)
	info.Automatic, info.Message = true, validText(message, MaxMessageLength)
	info.ExpiresUnixNano, _ = c.expiry(max(0, c.e.opts.KeepAutomatic)) // the options are within its limits
	return info
}

// automaticUnlessSame is automatic, but makes do with the previous checkpoint, unless somebody has asked for that to expire.
func (c *catalogChange) automaticUnlessSame(d *entry, prefix, message string) *record.Entry {
	same := c.sameAs(d)
	if same == nil || !same.info.Load().GetAutomatic() && same.info.Load().GetExpiresUnixNano() != 0 {
		return c.automatic(d, prefix, message)
	}
	return same.info.Load()
}

// checkpoint adds a checkpoint of a disk, named by the prefix and its id.
func (c *catalogChange) checkpoint(d *entry, prefix string) *record.Entry {
	name := func() string { return prefix + strconv.FormatUint(c.newestID+1, 10) }
	for d.checkpoints[name()] != nil {
		c.newestID++
	}
	disk := d.copyInfo()
	info := c.add(name(), disk)
	info.Disk, info.Parent, disk.Parent = disk.GetId(), disk.GetParent(), info.GetId()
	info.ObjectLock, info.Ancestors = disk.GetObjectLock(), disk.GetAncestors()
	c.put(disk, 0)
	return info
}
