package auth

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/coppicefs/coppice/vfs"
)

// This file tells a tenant that is refused by its quota what has been purged for it. A request such as an import is
// many writes, so the write that is refused is seldom the one that purged.

const (
	// PurgeNoticeTime is how long after a purge the quota's errors mention it.
	PurgeNoticeTime = 10 * time.Minute
	// maxPurgesNamed bounds the length of such an error.
	maxPurgesNamed = 10
)

// recentPurges are the purges for a tenant's quota since the last pause of PurgeNoticeTime.
type recentPurges struct {
	names []string // the first maxPurgesNamed
	count int
	last  time.Time
}

func (p *recentPurges) add(purged []vfs.Ref) {
	purged = slices.DeleteFunc(slices.Clone(purged), func(ref vfs.Ref) bool { return ref == vfs.Ref{} })
	if len(purged) == 0 { // They were parts of an interrupted push.
		return
	}
	if time.Since(p.last) > PurgeNoticeTime {
		*p = recentPurges{}
	}
	for _, ref := range purged[:min(len(purged), maxPurgesNamed-len(p.names))] {
		p.names = append(p.names, ref.String())
	}
	p.count += len(purged)
	p.last = time.Now()
}

// purgeNotice returns the end of a quota's error, which is empty if nothing has been purged lately.
func (t *Tenant) purgeNotice() string {
	recent := t.quota.purges
	if time.Since(recent.last) > PurgeNoticeTime {
		return ""
	}
	notice := ". To make room, the server has already purged " +
		english.Plural(recent.count, "deleted disk or unneeded checkpoint", "deleted disks or unneeded checkpoints")
	if t.hasLimitedToken() { // The error may reach that token, which must not learn other disks' names.
		return notice + ", which its log names"
	}
	notice += ": " + strings.Join(recent.names, ", ")
	if unnamed := recent.count - len(recent.names); unnamed > 0 {
		notice += fmt.Sprintf(", and %d more that its log names", unnamed)
	}
	return notice
}

// hasLimitedToken reports whether any of the tenant's tokens is for a single disk or checkpoint.
func (t *Tenant) hasLimitedToken() bool {
	for token := range t.registry.Tokens() {
		if token.GetTenant() == t.ID() && token.GetToken().GetTarget() != 0 {
			return true
		}
	}
	return false
}
