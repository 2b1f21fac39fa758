package engine

import (
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
)

// This file tells a tenant that is refused by its quota what has been purged for it. A request such as an import is
// many writes, so the one that is refused is seldom the one that purged.

const (
	// purgeNoticeTime is how long after a purge the quota's errors mention it.
	purgeNoticeTime = 10 * time.Minute
	// maxPurgesNamed bounds the length of such an error.
	maxPurgesNamed = 10
)

// recentPurges are those for an account's quota since the last pause of purgeNoticeTime. They need account.mu.
type recentPurges struct {
	names []string // the first maxPurgesNamed
	count int
	last  time.Time
}

func (a *account) notePurges(purged []Ref) {
	recent := &a.purges
	if time.Since(recent.last) > purgeNoticeTime {
		*recent = recentPurges{}
	}
	for _, ref := range purged[:min(len(purged), maxPurgesNamed-len(recent.names))] {
		recent.names = append(recent.names, ref.String())
	}
	recent.count += len(purged)
	recent.last = time.Now()
}

// purgeNotice returns the end of a quota's error, which is empty if nothing has been purged lately.
func (a *account) purgeNotice() string {
	recent := a.purges
	if time.Since(recent.last) > purgeNoticeTime {
		return ""
	}
	notice := ". To make room, the server has already purged " +
		english.Plural(recent.count, "deleted disk or unneeded checkpoint", "deleted disks or unneeded checkpoints")
	if a.hasLimitedToken() { // The error may reach that token, which must not learn other disks' names.
		return notice + ", which its log names"
	}
	notice += ": " + strings.Join(recent.names, ", ")
	if unnamed := recent.count - len(recent.names); unnamed > 0 {
		notice += fmt.Sprintf(", and %d more that its log names", unnamed)
	}
	return notice
}

// hasLimitedToken reports whether any of the tenant's tokens is for a single disk or checkpoint.
func (a *account) hasLimitedToken() bool {
	a.e.mu.RLock()
	defer a.e.mu.RUnlock()
	for _, token := range a.e.catalog.tokens {
		if info := token.info.Load(); info.GetTenant() == a.tenant.id() && info.GetToken().GetTarget() != 0 {
			return true
		}
	}
	return false
}
