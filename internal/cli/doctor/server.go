package doctor

import (
	"fmt"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Server describes the server to examine, which is running or is about to be started.
type Server struct {
	// DataDir is empty for a server on another machine.
	DataDir string
	// BucketURL, if set, is a bucket to test from this machine.
	BucketURL string
	// Key and OldKey are nil unless the store is encrypted.
	Key, OldKey []byte
	// Status is nil if no server answers. Failure then says why, unless no server is running.
	Status  *coppicev1.GetStatusResponse
	Failure error
}

func (s Server) check() Finding {
	switch {
	case s.Failure != nil:
		return Finding{
			State:  Failed,
			Detail: s.Failure.Error(),
			Fix:    "check --data, or --server and --token, and read the server's log",
		}
	case s.Status == nil:
		return passed("none answers, so it is stopped or still starting; 'coppice serve' starts one")
	case s.Status.GetFault() != "":
		return Finding{State: Failed,
			Detail: s.Status.GetFault(),
			Fix: "fix that cause, and the server goes on unless it says to restart; " +
				"but if another has taken over, this one never does, so export what it had not flushed, and soon"}
	}
	for _, m := range s.Status.GetMounts() {
		if m.GetError() != "" {
			return Finding{State: Failed,
				Detail: fmt.Sprintf("%s could not be mounted again at %s: %s", m.GetRef(), m.GetDir(), m.GetError()),
				Fix:    "fix that cause and mount it, or have the server forget it with 'coppice unmount'"}
		}
	}
	return passed("version %s is running, with no fault", s.Status.GetVersion())
}
