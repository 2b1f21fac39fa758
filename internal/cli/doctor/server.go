package doctor

import (
	"fmt"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Server is one that is running, or is about to be.
type Server struct {
	// DataDir is empty for one on another machine.
	DataDir string
	// BucketURL is empty unless it is to be tried from here.
	BucketURL string
	// Key and OldKey are nil unless the store is encrypted.
	Key, OldKey []byte
	// Status is nil if none answers. Then Failure says why, unless none is running.
	Status  *coppicev1.GetStatusResponse
	Failure error
}

func (s Server) check() Finding {
	switch {
	case s.Failure != nil:
		return Finding{State: Failed, Detail: s.Failure.Error(), Fix: "check --data, or --server and --token, and read the server's log"}
	case s.Status == nil:
		return fine("none answers, so it is stopped or still starting; 'coppice serve' starts one")
	case s.Status.GetFault() != "":
		return Finding{State: Failed, Detail: s.Status.GetFault(), Fix: "mend that cause, and the server goes on unless it says to restart; " +
			"but if another has taken over, this one never does, so export what it had not flushed, and soon"}
	}
	for _, m := range s.Status.GetMounts() {
		if m.GetError() != "" {
			return Finding{State: Failed, Detail: fmt.Sprintf("%s could not be mounted again at %s: %s", m.GetRef(), m.GetDir(), m.GetError()),
				Fix: "mend that cause and mount it, or have the server forget it with 'coppice unmount'"}
		}
	}
	return fine("version %s is running, with no fault", s.Status.GetVersion())
}
