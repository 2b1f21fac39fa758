package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/coppicefs/coppice/internal/protocol/result"
)

// silenceThreshold is how long a remote mount must have been silent for status to mention it.
const silenceThreshold = 2 * time.Second

func printSession(p page, s result.Session) {
	text := s.Holder
	if s.Exclusive {
		text += " (exclusive)"
	} else if s.ReadOnly {
		text += " (read-only)"
	}
	if s.Delegated {
		text += ", delegated"
	}
	if s.SilentSeconds >= silenceThreshold.Seconds() {
		text += fmt.Sprintf(", silent for %.0fs", s.SilentSeconds)
	}
	p.row("In use by", text)
	for _, l := range s.Locks {
		p.row("  Lock", lockSummary(l))
	}
	if more := s.LockCount - len(s.Locks); more > 0 {
		p.row("  Lock", fmt.Sprintf("and %d more", more))
	}
}

func lockSummary(l result.Lock) string {
	mode := either(l.Exclusive, "exclusive", "shared")
	text := fmt.Sprintf("%s %s on %s", mode, l.Kind, cmp.Or(l.Path, fmt.Sprint("inode ", l.Inode)))
	if l.Length > 0 {
		text += fmt.Sprintf(", bytes %d to %d", l.Start, l.Start+l.Length-1)
	} else if l.Start > 0 {
		text += fmt.Sprintf(", from byte %d", l.Start)
	}
	return fmt.Sprintf("%s, by pid %d", text, l.PID)
}
