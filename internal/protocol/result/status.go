package result

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// DiskStatus is all that is known of one disk, with its resume report.
type DiskStatus struct {
	Disk
	LastSession LastSession `json:"last_session"`
	SinceGood   *Tally      `json:"since_good"`
	RunningTry  *Try        `json:"running_try"`
	LastTry     *Try        `json:"last_try"`
	Sessions    []Session   `json:"sessions"`
	Link        *LinkStatus `json:"link"`
	NBD         string      `json:"nbd"`
	Fault       string      `json:"fault"`
}

// DiskStatusOf converts one.
func DiskStatusOf(r *coppicev1.GetDiskResponse) DiskStatus {
	d, report := r.GetDisk(), r.GetReport()
	return DiskStatus{
		DiskOf(d), lastSessionOf(report.GetLastSession()), tallyOf(report.GetSinceGood()), TryOf(report.GetRunningTry()), TryOf(report.GetLastTry()),
		List(d.GetSessions(), sessionOf), linkStatusOf(d.GetLink()), r.GetNbd(), r.GetFault(),
	}
}

// LastSession is how the last one that could write ended.
type LastSession struct {
	Ended                string     `json:"ended"`
	Holder               string     `json:"holder"`
	BeganAt              *time.Time `json:"began_at"`
	EndedAt              *time.Time `json:"ended_at"`
	SurvivedUntil        *time.Time `json:"survived_until"`
	LaterWritesMayBeLost bool       `json:"later_writes_may_be_lost"`
	OpenForWrite         []string   `json:"open_for_write"`
	MoreOpenForWrite     bool       `json:"more_open_for_write"`
	InterruptedTry       *Try       `json:"interrupted_try"`
}

func lastSessionOf(s *coppicev1.LastSession) LastSession {
	return LastSession{
		s.GetEnded(), s.GetHolder(), OptionalTime(s.GetBeganAt()), OptionalTime(s.GetEndedAt()), OptionalTime(s.GetSurvivedUntil()),
		s.GetLaterWritesMayBeLost(), List(s.GetOpenForWrite(), func(path []byte) string { return string(path) }), s.GetMoreOpenForWrite(),
		TryOf(s.GetInterruptedTry()),
	}
}

// Tally counts changed paths.
type Tally struct {
	Added    int64 `json:"added"`
	Removed  int64 `json:"removed"`
	Modified int64 `json:"modified"`
	Renamed  int64 `json:"renamed"`
	Bytes    int64 `json:"bytes"`
	Partial  bool  `json:"partial"`
}

func tallyOf(t *coppicev1.Tally) *Tally {
	if t == nil {
		return nil
	}
	return &Tally{t.GetAdded(), t.GetRemoved(), t.GetModified(), t.GetRenamed(), t.GetBytes(), t.GetPartial()}
}

// Try is one that is running or has ended.
type Try struct {
	Command    string     `json:"command"`
	BeganAt    time.Time  `json:"began_at"`
	Before     string     `json:"before"`
	Outcome    string     `json:"outcome"`
	Detail     string     `json:"detail"`
	EndedAt    *time.Time `json:"ended_at"`
	RolledBack bool       `json:"rolled_back"`
	After      string     `json:"after"`
}

// TryOf converts one, or none.
func TryOf(t *coppicev1.Try) *Try {
	if t == nil {
		return nil
	}
	return &Try{
		t.GetCommand(), t.GetBeganAt().AsTime(), t.GetBefore(), t.GetOutcome(), t.GetDetail(), OptionalTime(t.GetEndedAt()),
		t.GetRolledBack(), t.GetAfter(),
	}
}

// Session is one that is open.
type Session struct {
	Holder    string `json:"holder"`
	ReadOnly  bool   `json:"read_only"`
	Exclusive bool   `json:"exclusive"`
	Remote    bool   `json:"remote"`
	// SilentSeconds is the time since a remote mount was last heard from.
	SilentSeconds float64 `json:"silent_seconds"`
	Locks         []Lock  `json:"locks"`
	LockCount     int     `json:"lock_count"`
}

// Lock is one that a session holds.
type Lock struct {
	Path      string `json:"path"`
	Inode     uint64 `json:"inode"`
	Kind      string `json:"kind"`
	Exclusive bool   `json:"exclusive"`
	Start     int64  `json:"start"`
	Length    int64  `json:"length"`
	PID       uint32 `json:"pid"`
}

func sessionOf(s *coppicev1.Session) Session {
	locks := List(s.GetLocks(), func(l *coppicev1.Lock) Lock {
		kind := map[bool]string{true: "flock", false: "fcntl"}[l.GetFlock()]
		return Lock{string(l.GetPath()), l.GetInode(), kind, l.GetExclusive(), l.GetStart(), l.GetLength(), l.GetPid()}
	})
	return Session{
		s.GetHolder(), s.GetReadOnly(), s.GetExclusive(), s.GetSilent() != nil, s.GetSilent().AsDuration().Seconds(), locks, int(s.GetLockCount()),
	}
}
