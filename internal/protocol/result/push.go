package result

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Pushed is the outcome of a push.
type Pushed struct {
	SentBytes       int64  `json:"sent_bytes"`
	SentCheckpoints int32  `json:"sent_checkpoints"`
	LeftOut         int32  `json:"left_out"`
	Checkpoint      string `json:"checkpoint"`
	Name            string `json:"name"`
}

// PushedOf converts the result of Push.
func PushedOf(r *coppicev1.PushResult) Pushed {
	return Pushed{
		SentBytes:       r.GetSentBytes(),
		SentCheckpoints: r.GetSentCheckpoints(),
		LeftOut:         r.GetLeftOut(),
		Checkpoint:      r.GetCheckpoint(),
		Name:            r.GetName(),
	}
}

// StandingCopy is a push that the server repeats.
type StandingCopy struct {
	Disk         string     `json:"disk"`
	URL          string     `json:"url"`
	Tenant       string     `json:"tenant"`
	Name         string     `json:"name"`
	EverySeconds float64    `json:"every_seconds"`
	Copied       *time.Time `json:"copied"`
	LagSeconds   float64    `json:"lag_seconds"`
	Fault        string     `json:"fault"`
	TokenFile    string     `json:"token_file"`
}

// StandingCopyOf converts the API's standing copy.
func StandingCopyOf(c *coppicev1.StandingCopy) StandingCopy {
	return StandingCopy{
		Disk:         c.GetDisk(),
		URL:          c.GetUrl(),
		Tenant:       c.GetTenant(),
		Name:         c.GetName(),
		EverySeconds: c.GetEvery().AsDuration().Seconds(),
		Copied:       OptionalTime(c.GetCopied()),
		LagSeconds:   c.GetLag().AsDuration().Seconds(),
		Fault:        c.GetFault(),
		TokenFile:    c.GetTokenFile(),
	}
}

// StandingCopyTotals sums up standing copies.
type StandingCopyTotals struct {
	Count             int32   `json:"count"`
	Failing           int32   `json:"failing"`
	LongestLagSeconds float64 `json:"longest_lag_seconds"`
}

// StandingCopyTotalsOf converts the API's totals.
func StandingCopyTotalsOf(t *coppicev1.StandingCopyTotals) StandingCopyTotals {
	return StandingCopyTotals{t.GetCount(), t.GetFailing(), t.GetLongestLag().AsDuration().Seconds()}
}
