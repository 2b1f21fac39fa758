package api

import (
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func diskMessage(d engine.Disk) *coppicev1.Disk {
	return &coppicev1.Disk{
		Name: d.Name, Kind: string(d.Kind), Created: timestamppb.New(d.Created), Size: d.Size, Used: d.Used, Inodes: d.Inodes,
		Origin: d.Origin.String(), Checkpoints: int32(d.Checkpoints), LastGood: d.LastGood, Holders: d.Holders,
	}
}

func checkpointMessage(c engine.Checkpoint) *coppicev1.Checkpoint {
	return &coppicev1.Checkpoint{
		Disk: c.Ref.Disk, Name: c.Ref.Checkpoint, Created: timestamppb.New(c.Created), Message: c.Message,
		Good: c.Good, Automatic: c.Automatic, Parent: c.Parent.String(), Used: c.Used,
	}
}

func damageMessage(d engine.Damage) *coppicev1.Damage {
	return &coppicev1.Damage{Ref: d.Ref.String(), Path: []byte(d.Path), Offset: d.Offset, Length: d.Length, Problem: d.Problem}
}

func messages[T, M any](values []T, convert func(T) M) []M {
	converted := make([]M, len(values))
	for i, v := range values {
		converted[i] = convert(v)
	}
	return converted
}
