package s3gw

import (
	"errors"
	"net/http"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

func (r *request) bypassesGovernance() bool {
	return strings.EqualFold(r.Header.Get("X-Amz-Bypass-Governance-Retention"), "true")
}

func failureOf(d engine.Deleted) error {
	if errors.Is(d.Err, errNothingToDelete) {
		return nil
	}
	return d.Err
}

func (r *request) deleteObject() error {
	ref, err := r.ref()
	if err != nil {
		return err
	}
	condition := deleteCondition{
		r.Header.Get("If-Match"), r.Header.Get("X-Amz-If-Match-Last-Modified-Time"),
		r.Header.Get("X-Amz-If-Match-Size"),
	}
	outcomes, err := r.objects.Delete(engine.Deletion{
		Key: ref.Key, Version: ref.Version, Bypass: r.bypassesGovernance(), If: condition.check(),
	})
	if err != nil {
		return err
	}
	if err := failureOf(outcomes[0]); err != nil {
		return err
	}
	r.setVersion(outcomes[0].Object)
	return r.reply(http.StatusNoContent)
}

type deleteRequest struct {
	Quiet   bool
	Objects []struct {
		Key     string
		Version *string `xml:"VersionId"`
		deleteCondition
	} `xml:"Object"`
}

// deleteOutcome is the result of one deletion. It has a Code only if the deletion failed.
type deleteOutcome struct {
	Key           string
	Version       string `xml:"VersionId,omitempty"`
	DeleteMarker  bool   `xml:",omitempty"`
	MarkerVersion string `xml:"DeleteMarkerVersionId,omitempty"`
	Code          code   `xml:",omitempty"`
	Message       string `xml:",omitempty"`
}

func (r *request) deleteObjects() error {
	var message deleteRequest
	if err := r.objects.Writable(); err != nil {
		return err
	}
	if err := r.readXML(&message, maxList, false); err != nil {
		return err
	}
	if n := len(message.Objects); n == 0 || n > maxPage {
		return failf(gofakes3.ErrMalformedXML, "one request must delete from 1 to %d objects", maxPage)
	}
	deletions := make([]engine.Deletion, len(message.Objects))
	for i, o := range message.Objects {
		deletions[i] = engine.Deletion{Key: o.Key, Bypass: r.bypassesGovernance(), If: o.check()}
		if o.Key == "" || o.Version != nil && *o.Version == "" {
			return failf(gofakes3.ErrMalformedXML, "neither a key nor a version's id can be empty")
		}
		if o.Version != nil {
			deletions[i].Version = *o.Version
		}
	}
	outcomes, err := r.objects.Delete(deletions...)
	if err != nil {
		return err
	}

	var result struct{ Deleted, Error []deleteOutcome }
	for i, d := range outcomes {
		outcome := deleteOutcome{Key: deletions[i].Key, Version: deletions[i].Version}
		if err := failureOf(d); err != nil {
			f := r.toFailure(err)
			outcome.Code, outcome.Message = f.code, f.message
			result.Error = append(result.Error, outcome)
		} else if !message.Quiet {
			if d.DeleteMarker {
				outcome.DeleteMarker, outcome.MarkerVersion = true, d.Version
			}
			result.Deleted = append(result.Deleted, outcome)
		}
	}
	return r.replyXML("DeleteResult", result)
}
