package linked

import (
	"maps"
	"time"

	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// A bucket with versions or soft delete bills for every object that write-back replaces. So there, a file that keeps
// changing is written back less and less often. A Flush is not held up.
const (
	// The gap between two write-backs is an eighth of the time for which the file has kept changing, up to maxGap.
	gapDivisor = 8
	maxGap     = 30 * time.Minute
	// streakTimeout is how long past two gaps a file must go without a write-back for its streak to end.
	streakTimeout = 10 * time.Minute
	// retentionInterval is how often the bucket is asked whether it keeps copies, while that matters.
	retentionInterval = 10 * time.Minute
)

// pacer is used only by the goroutine that calls WriteBack.
type pacer struct {
	streaks     map[filesys.Ino]streak
	keepsCopies bool
	asked       time.Time
}

// streak is a run of write-backs of one inode.
type streak struct{ first, last time.Time }

func (s streak) gap() time.Duration { return min(s.last.Sub(s.first)/gapDivisor, maxGap) }

// heldBack reports whether an inode that has been unchanged for a given time must go on waiting.
func (l *Link) heldBack(ino filesys.Ino, unchanged time.Duration, now time.Time) bool {
	p := &l.writer.pacer
	s := p.streaks[ino]
	if now.Sub(s.last).Abs() >= s.gap() || unchanged >= s.gap()/4 {
		return false
	}
	if now.Sub(p.asked).Abs() >= retentionInterval {
		p.asked, p.keepsCopies = now, l.bucket.keepsCopies(l.ended)
	}
	return p.keepsCopies
}

// note records that an inode's write-back has started.
func (p *pacer) note(ino filesys.Ino, now time.Time) {
	s, found := p.streaks[ino]
	if !found {
		s.first = now
	}
	if found || len(p.streaks) < maxWaited {
		p.streaks[ino] = streak{s.first, now}
	}
}

func (p *pacer) forgetEnded(now time.Time) {
	maps.DeleteFunc(p.streaks, func(_ filesys.Ino, s streak) bool { return now.Sub(s.last) > 2*s.gap()+streakTimeout })
}
