package result

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// DiskStatus is all that is known of one disk, with its resume report.
type DiskStatus struct {
	Disk
	LastSession        LastSession         `json:"last_session"`
	SinceGood          *Tally              `json:"since_good"`
	RunningTry         *Try                `json:"running_try"`
	LastTry            *Try                `json:"last_try"`
	UnfinishedInstalls []UnfinishedInstall `json:"unfinished_installs"`
	Sessions           []Session           `json:"sessions"`
	Link               *LinkStatus         `json:"link"`
	StandingCopies     []StandingCopy      `json:"standing_copies"`
	NBD                string              `json:"nbd"`
	Fault              string              `json:"fault"`
}

// DiskStatusOf converts the response to GetDisk.
func DiskStatusOf(r *coppicev1.GetDiskResponse) DiskStatus {
	d, report := r.GetDisk(), r.GetReport()
	return DiskStatus{
		Disk:               DiskOf(d),
		LastSession:        lastSessionOf(report.GetLastSession()),
		SinceGood:          tallyOf(report.GetSinceGood()),
		RunningTry:         TryOf(report.GetRunningTry()),
		LastTry:            TryOf(report.GetLastTry()),
		UnfinishedInstalls: List(report.GetUnfinishedInstalls(), unfinishedInstallOf),
		Sessions:           List(d.GetSessions(), sessionOf),
		Link:               linkStatusOf(d.GetLink()),
		StandingCopies:     List(r.GetStandingCopies(), StandingCopyOf),
		NBD:                r.GetNbd(),
		Fault:              r.GetFault(),
	}
}

// UnfinishedInstall is a package manager's work that was cut off, or is still going on.
type UnfinishedInstall struct {
	Manager string `json:"manager"`
	Dir     string `json:"dir"`
	Sign    string `json:"sign"`
}

func unfinishedInstallOf(u *coppicev1.UnfinishedInstall) UnfinishedInstall {
	return UnfinishedInstall{u.GetManager(), string(u.GetDir()), u.GetSign()}
}

// LastSession says how the last session that could write ended.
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
		Ended:                s.GetEnded(),
		Holder:               s.GetHolder(),
		BeganAt:              OptionalTime(s.GetBeganAt()),
		EndedAt:              OptionalTime(s.GetEndedAt()),
		SurvivedUntil:        OptionalTime(s.GetSurvivedUntil()),
		LaterWritesMayBeLost: s.GetLaterWritesMayBeLost(),
		OpenForWrite:         List(s.GetOpenForWrite(), func(path []byte) string { return string(path) }),
		MoreOpenForWrite:     s.GetMoreOpenForWrite(),
		InterruptedTry:       TryOf(s.GetInterruptedTry()),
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
	return &Tally{
		Added:    t.GetAdded(),
		Removed:  t.GetRemoved(),
		Modified: t.GetModified(),
		Renamed:  t.GetRenamed(),
		Bytes:    t.GetBytes(),
		Partial:  t.GetPartial(),
	}
}

// Try describes a try that is running or has ended.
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

// TryOf converts the API's try, which may be nil.
func TryOf(t *coppicev1.Try) *Try {
	if t == nil {
		return nil
	}
	return &Try{
		Command:    t.GetCommand(),
		BeganAt:    t.GetBeganAt().AsTime(),
		Before:     t.GetBefore(),
		Outcome:    t.GetOutcome(),
		Detail:     t.GetDetail(),
		EndedAt:    OptionalTime(t.GetEndedAt()),
		RolledBack: t.GetRolledBack(),
		After:      t.GetAfter(),
	}
}

// Session describes an open session.
type Session struct {
	Holder    string `json:"holder"`
	ReadOnly  bool   `json:"read_only"`
	Exclusive bool   `json:"exclusive"`
	Remote    bool   `json:"remote"`
	Delegated bool   `json:"delegated"`
	// SilentSeconds is the time since a remote mount was last heard from.
	SilentSeconds float64 `json:"silent_seconds"`
	Locks         []Lock  `json:"locks"`
	LockCount     int     `json:"lock_count"`
}

// Lock describes a file lock that a session holds.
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
		kind := "fcntl"
		if l.GetFlock() {
			kind = "flock"
		}
		return Lock{
			Path:      string(l.GetPath()),
			Inode:     l.GetInode(),
			Kind:      kind,
			Exclusive: l.GetExclusive(),
			Start:     l.GetStart(),
			Length:    l.GetLength(),
			PID:       l.GetPid(),
		}
	})
	return Session{
		Holder:        s.GetHolder(),
		ReadOnly:      s.GetReadOnly(),
		Exclusive:     s.GetExclusive(),
		Remote:        s.GetSilent() != nil,
		Delegated:     s.GetDelegated(),
		SilentSeconds: s.GetSilent().AsDuration().Seconds(),
		Locks:         locks,
		LockCount:     int(s.GetLockCount()),
	}
}
