package result

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Deletion says when a disk or a checkpoint was deleted. ID tells it from others that had the same name.
type Deletion struct {
	ID              uint64    `json:"id"`
	Deleted         time.Time `json:"deleted"`
	RestorableUntil time.Time `json:"restorable_until"`
}

// DeletedDisk is a disk that can be restored.
type DeletedDisk struct {
	Disk
	Deletion
}

// DeletedCheckpoint is a checkpoint that can be restored.
type DeletedCheckpoint struct {
	Checkpoint
	Deletion
}

// Deleted lists what can be restored.
type Deleted struct {
	Disks       []DeletedDisk       `json:"disks"`
	Checkpoints []DeletedCheckpoint `json:"checkpoints"`
}

// DeletedOf converts the response to ListDeleted.
func DeletedOf(r *coppicev1.ListDeletedResponse) Deleted {
	return Deleted{
		Disks: List(r.GetDisks(), func(d *coppicev1.DeletedDisk) DeletedDisk {
			return DeletedDisk{Disk: DiskOf(d.GetDisk()), Deletion: deletionOf(d.GetDeletion())}
		}),
		Checkpoints: List(r.GetCheckpoints(), func(c *coppicev1.DeletedCheckpoint) DeletedCheckpoint {
			return DeletedCheckpoint{Checkpoint: CheckpointOf(c.GetCheckpoint()), Deletion: deletionOf(c.GetDeletion())}
		}),
	}
}

func deletionOf(d *coppicev1.Deletion) Deletion {
	return Deletion{ID: d.GetId(), Deleted: d.GetDeleted().AsTime(), RestorableUntil: d.GetRestorableUntil().AsTime()}
}
