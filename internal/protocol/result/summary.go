package result

import coppicev1 "github.com/coppicefs/coppice/api/v1"

// DiffSummary is what a diff says of itself as a whole.
type DiffSummary struct {
	Packages    []PackageChange  `json:"packages"`
	Directories []DirectoryTally `json:"directories"`
	Omitted     []DirectoryTally `json:"omitted"`
	NextCursor  string           `json:"next_cursor"`
}

// PackageChange is an installed package that was added, removed or changed.
type PackageChange struct {
	Manager    string `json:"manager"`
	Name       string `json:"name"`
	Change     string `json:"change"`
	OldVersion string `json:"old_version"`
	Version    string `json:"version"`
	Dir        string `json:"dir"`
}

// DirectoryTally counts the changes at and under a path.
type DirectoryTally struct {
	Path string `json:"path"`
	Tally
}

// DiffSummaryOf converts the last part of a diff.
func DiffSummaryOf(last *coppicev1.DiffResponse) DiffSummary {
	directoryOf := func(d *coppicev1.DirectoryTally) DirectoryTally {
		return DirectoryTally{string(d.GetPath()), *tallyOf(d.GetTally())}
	}
	return DiffSummary{
		Packages: List(last.GetPackages(), packageChangeOf), Directories: List(last.GetDirectories(), directoryOf),
		Omitted: List(last.GetOmitted(), directoryOf), NextCursor: last.GetNextCursor(),
	}
}

func packageChangeOf(p *coppicev1.PackageChange) PackageChange {
	change := "changed"
	if p.GetOldVersion() == "" {
		change = "added"
	} else if p.GetVersion() == "" {
		change = "removed"
	}
	return PackageChange{p.GetManager(), p.GetName(), change, p.GetOldVersion(), p.GetVersion(), string(p.GetDir())}
}

// Event is a change to a watched disk.
type Event struct {
	Path       string `json:"path"`
	PathBase64 []byte `json:"path_base64,omitempty"`
	Change     string `json:"change"`
	From       string `json:"from"`
	FromBase64 []byte `json:"from_base64,omitempty"`
	Type       string `json:"type"`
	Cursor     string `json:"cursor"`
}

// EventOf converts an event from the API's message.
func EventOf(e *coppicev1.Event) Event {
	return Event{
		Path: string(e.GetPath()), PathBase64: bytesUnlessUTF8(e.GetPath()), Change: e.GetChange(),
		From: string(e.GetFrom()), FromBase64: bytesUnlessUTF8(e.GetFrom()), Type: e.GetType(), Cursor: e.GetCursor(),
	}
}

// Space is what removing each disk or checkpoint would free. The Deleted ones hold theirs until they are purged.
type Space struct {
	Entries []SpaceEntry `json:"entries"`
	Deleted []SpaceEntry `json:"deleted"`
}

// SpaceEntry is the space that only one disk or checkpoint holds.
type SpaceEntry struct {
	Ref            string `json:"ref"`
	ExclusiveBytes int64  `json:"exclusive_bytes"`
	Partial        bool   `json:"partial,omitempty"`
}

// SpaceOf converts the response to MeasureSpace.
func SpaceOf(r *coppicev1.MeasureSpaceResponse) Space {
	s := Space{Entries: []SpaceEntry{}, Deleted: []SpaceEntry{}}
	for _, e := range r.GetEntries() {
		entry := SpaceEntry{e.GetRef(), e.GetExclusiveBytes(), e.GetPartial()}
		if e.GetDeleted() {
			s.Deleted = append(s.Deleted, entry)
		} else {
			s.Entries = append(s.Entries, entry)
		}
	}
	return s
}
