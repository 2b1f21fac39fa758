// Package result is the JSON that the command prints, that a mount shows as its status, and that MCP tools answer
// with. Unlike in the API's JSON, every field is always there, and numbers are numbers.
package result

import (
	"bytes"
	"encoding/json"
	"maps"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// JSON encodes a result.
func JSON(result any) ([]byte, error) {
	var text bytes.Buffer
	out := json.NewEncoder(&text)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	err := out.Encode(result)
	return text.Bytes(), err
}

// List converts each of some messages. The result is never nil, so that its JSON is [] and not null.
func List[M, R any](messages []M, convert func(M) R) []R {
	list := []R{}
	for _, m := range messages {
		list = append(list, convert(m))
	}
	return list
}

// OptionalTime converts a timestamp, and returns nil for one that is unset.
func OptionalTime(t *timestamppb.Timestamp) *time.Time {
	if t == nil {
		return nil
	}
	return new(t.AsTime())
}

func labelsOf(labels map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, labels)
	return all
}

// Disk is a disk in a list.
type Disk struct {
	Name        string            `json:"name"`
	Kind        string            `json:"kind"`
	Created     time.Time         `json:"created"`
	Size        int64             `json:"size"`
	Used        int64             `json:"used"`
	Inodes      int64             `json:"inodes"`
	Origin      string            `json:"origin"`
	Parent      string            `json:"parent"`
	Edited      bool              `json:"edited"`
	Checkpoints int32             `json:"checkpoints"`
	LastGood    string            `json:"last_good"`
	Holders     []string          `json:"holders"`
	InBucket    bool              `json:"in_bucket"`
	Labels      map[string]string `json:"labels"`
	Expires     *time.Time        `json:"expires"`
	Schedule    *Schedule         `json:"schedule"`
	Link        *Link             `json:"link"`
}

// Schedule describes a disk's periodic checkpoints.
type Schedule struct {
	EverySeconds   float64 `json:"every_seconds"`
	Keep           int32   `json:"keep"`
	KeepForSeconds float64 `json:"keep_for_seconds"`
}

// Disks is a list of disks.
type Disks struct {
	Disks []Disk `json:"disks"`
}

// DisksOf converts the API's disks.
func DisksOf(disks []*coppicev1.Disk) Disks { return Disks{List(disks, DiskOf)} }

// DiskOf converts the API's disk.
func DiskOf(d *coppicev1.Disk) Disk {
	disk := Disk{
		Name:        d.GetName(),
		Kind:        d.GetKind(),
		Created:     d.GetCreated().AsTime(),
		Size:        d.GetSize(),
		Used:        d.GetUsed(),
		Inodes:      d.GetInodes(),
		Origin:      d.GetOrigin(),
		Parent:      d.GetParent(),
		Edited:      d.GetEdited(),
		Checkpoints: d.GetCheckpoints(),
		LastGood:    d.GetLastGood(),
		Holders:     append([]string{}, d.GetHolders()...),
		InBucket:    d.GetInBucket(),
		Labels:      labelsOf(d.GetLabels()),
		Expires:     OptionalTime(d.GetExpires()),
		Link:        linkOf(d.GetLink()),
	}
	if s := d.GetSchedule(); s != nil {
		disk.Schedule = &Schedule{
			EverySeconds:   s.GetEvery().AsDuration().Seconds(),
			Keep:           s.GetKeep(),
			KeepForSeconds: s.GetKeepFor().AsDuration().Seconds(),
		}
	}
	return disk
}

// Checkpoint describes a checkpoint.
type Checkpoint struct {
	Ref       string            `json:"ref"`
	Disk      string            `json:"disk"`
	Name      string            `json:"name"`
	Created   time.Time         `json:"created"`
	Message   string            `json:"message"`
	Good      bool              `json:"good"`
	Automatic bool              `json:"automatic"`
	Parent    string            `json:"parent"`
	Used      int64             `json:"used"`
	InBucket  bool              `json:"in_bucket"`
	Image     bool              `json:"image"`
	Linked    bool              `json:"linked"`
	Labels    map[string]string `json:"labels"`
	Expires   *time.Time        `json:"expires"`
}

// CheckpointOf converts the API's checkpoint.
func CheckpointOf(c *coppicev1.Checkpoint) Checkpoint {
	return Checkpoint{
		Ref:       c.GetDisk() + "@" + c.GetName(),
		Disk:      c.GetDisk(),
		Name:      c.GetName(),
		Created:   c.GetCreated().AsTime(),
		Message:   c.GetMessage(),
		Good:      c.GetGood(),
		Automatic: c.GetAutomatic(),
		Parent:    c.GetParent(),
		Used:      c.GetUsed(),
		InBucket:  c.GetInBucket(),
		Image:     c.GetImage(),
		Linked:    c.GetLinked(),
		Labels:    labelsOf(c.GetLabels()),
		Expires:   OptionalTime(c.GetExpires()),
	}
}

// Saved is the result of asking for a checkpoint. Unchanged says that no new one was made, and this is the previous
// one.
type Saved struct {
	Checkpoint
	Unchanged bool `json:"unchanged"`
}

// SavedOf converts the response to CreateCheckpoint.
func SavedOf(r *coppicev1.CreateCheckpointResponse) Saved {
	return Saved{Checkpoint: CheckpointOf(r.GetCheckpoint()), Unchanged: r.GetUnchanged()}
}

// Rollback is the checkpoint that a disk returned to, and the checkpoint of its state before the rollback.
type Rollback struct {
	To    Checkpoint `json:"to"`
	Saved Checkpoint `json:"saved"`
}

// RollbackOf converts the response to Rollback.
func RollbackOf(r *coppicev1.RollbackResponse) Rollback {
	return Rollback{To: CheckpointOf(r.GetTo()), Saved: CheckpointOf(r.GetSaved())}
}
