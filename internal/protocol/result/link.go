package result

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Link is the bucket that a disk shows.
type Link struct {
	URL            string  `json:"url"`
	RefreshSeconds float64 `json:"refresh_seconds"`
	ReadOnly       bool    `json:"read_only"`
	Private        bool    `json:"private"`
}

// LinkStatus is a link with the details that only the status of one disk shows.
type LinkStatus struct {
	Link
	Pending   int64      `json:"pending"`
	Conflicts []Conflict `json:"conflicts"`
	Skipped   []Skipped  `json:"skipped"`
	Fault     string     `json:"fault"`
}

// Conflict is a path that somebody else changed in the bucket first.
type Conflict struct {
	Path   string    `json:"path"`
	KeptAs string    `json:"kept_as"`
	Time   time.Time `json:"time"`
}

// Skipped is a key that cannot be a path.
type Skipped struct {
	Key string `json:"key"`
	Why string `json:"why"`
}

func linkOf(l *coppicev1.Link) *Link {
	if l == nil {
		return nil
	}
	return &Link{
		URL:            l.GetUrl(),
		RefreshSeconds: l.GetRefresh().AsDuration().Seconds(),
		ReadOnly:       l.GetReadOnly(),
		Private:        l.GetPrivate(),
	}
}

func linkStatusOf(l *coppicev1.Link) *LinkStatus {
	if l == nil {
		return nil
	}
	return &LinkStatus{
		Link: *linkOf(l), Pending: l.GetPending(), Fault: l.GetFault(),
		Conflicts: List(l.GetConflicts(), func(c *coppicev1.Conflict) Conflict {
			return Conflict{Path: string(c.GetPath()), KeptAs: string(c.GetKeptAs()), Time: c.GetTime().AsTime()}
		}),
		Skipped: List(l.GetSkipped(), func(s *coppicev1.SkippedKey) Skipped {
			return Skipped{Key: string(s.GetKey()), Why: s.GetWhy()}
		}),
	}
}
