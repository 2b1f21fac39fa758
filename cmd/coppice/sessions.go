package main

import (
	"cmp"
	"fmt"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// quietAfter is the silence of a remote mount that is worth mentioning.
const quietAfter = 2 * time.Second

type session struct {
	Holder    string `json:"holder"`
	ReadOnly  bool   `json:"read_only"`
	Exclusive bool   `json:"exclusive"`
	Remote    bool   `json:"remote"`
	// SilentSeconds is the time since a remote mount was last heard from.
	SilentSeconds float64 `json:"silent_seconds"`
	Locks         []lock  `json:"locks"`
	LockCount     int     `json:"lock_count"`
}

type lock struct {
	Path      string `json:"path"`
	Inode     uint64 `json:"inode"`
	Kind      string `json:"kind"`
	Exclusive bool   `json:"exclusive"`
	Start     int64  `json:"start"`
	Length    int64  `json:"length"`
	PID       uint32 `json:"pid"`
}

func sessionsOf(d *coppicev1.Disk) []session {
	sessions := []session{}
	for _, s := range d.GetSessions() {
		locks := []lock{}
		for _, l := range s.GetLocks() {
			kind := map[bool]string{true: "flock", false: "fcntl"}[l.GetFlock()]
			locks = append(locks, lock{string(l.GetPath()), l.GetInode(), kind, l.GetExclusive(), l.GetStart(), l.GetLength(), l.GetPid()})
		}
		sessions = append(sessions, session{
			s.GetHolder(), s.GetReadOnly(), s.GetExclusive(), s.GetSilent() != nil, s.GetSilent().AsDuration().Seconds(), locks, int(s.GetLockCount()),
		})
	}
	return sessions
}

func (s session) print(p page) {
	text := s.Holder
	if s.Exclusive {
		text += " (exclusive)"
	} else if s.ReadOnly {
		text += " (read-only)"
	}
	if s.SilentSeconds >= quietAfter.Seconds() {
		text += fmt.Sprintf(", silent for %.0fs", s.SilentSeconds)
	}
	p.row("In use by", text)
	for _, l := range s.Locks {
		p.row("  Lock", l.summary())
	}
	if more := s.LockCount - len(s.Locks); more > 0 {
		p.row("  Lock", fmt.Sprintf("and %d more", more))
	}
}

func (l lock) summary() string {
	mode := map[bool]string{true: "exclusive", false: "shared"}[l.Exclusive]
	text := fmt.Sprintf("%s %s on %s", mode, l.Kind, cmp.Or(l.Path, fmt.Sprint("inode ", l.Inode)))
	if l.Length > 0 {
		text += fmt.Sprintf(", bytes %d to %d", l.Start, l.Start+l.Length-1)
	} else if l.Start > 0 {
		text += fmt.Sprintf(", from byte %d", l.Start)
	}
	return fmt.Sprintf("%s, by pid %d", text, l.PID)
}
