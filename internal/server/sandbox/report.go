package sandbox

import (
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// This file words what survives each event.

type report = coppicev1.SandboxReport

const kept, lost, none = "kept", "lost", "none"

// end has a record say that its sandbox is not running.
func end(rec *record.Record, state string, r *report) {
	rec.RunBy, rec.Snapshot = "", nil
	rec.Sandbox.State, rec.Sandbox.Report, rec.Sandbox.Node, rec.Sandbox.Checkpoint = state, r, "", ""
}

// endWithMemory is end for a sandbox that can be resumed.
func endWithMemory(rec *record.Record, snapshot *record.Snapshot, r *report) {
	end(rec, statePaused, r)
	rec.Snapshot, rec.Sandbox.Checkpoint = snapshot, rec.GetSandbox().GetName()+"@"+snapshot.GetCheckpoint()
}

func creation(source string) *report {
	return &report{Event: "created", Detail: "it was made from " + source, Source: source, AsOf: timestamppb.Now(), Files: kept, Processes: none, Connections: none}
}

func pausing(why string, snapshot *record.Snapshot) *report {
	return &report{Event: "paused", Detail: why, AsOf: snapshot.GetRootCreated(), Files: kept, Processes: kept, Connections: lost}
}

func forking(parent string, snapshot *record.Snapshot) *report {
	r := pausing("it was forked from "+parent, snapshot)
	r.Event, r.Source = "forked", parent
	return r
}

func stopping(why string, asOf *timestamppb.Timestamp, synced bool) *report {
	return &report{Event: "stopped", Detail: why, AsOf: asOf, Files: kept, Processes: lost, Connections: lost, LaterWritesMayBeLost: !synced}
}

func vmDeath(why string) *report {
	return &report{Event: "vm_died", Detail: strings.ToValidUTF8(why, "?"), Files: kept, Processes: lost, Connections: lost, LaterWritesMayBeLost: true}
}

// hostDeath takes what it can from the root disk's own report.
func hostDeath(rec *record.Record, root *coppicev1.GetDiskResponse) *report {
	r, last := vmDeath("its host ended without pausing it"), root.GetReport().GetLastSession()
	r.Event = "host_died"
	if last.GetEnded() == "restored" && !last.GetEndedAt().AsTime().Before(rec.GetSandbox().GetReport().GetStartedAt().AsTime()) {
		r.Detail, r.AsOf = "its disk was restored from the bucket, which may lack even writes that were synced", last.GetSurvivedUntil()
	}
	return r
}
