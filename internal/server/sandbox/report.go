package sandbox

import (
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

// This file builds the reports that say what survived each event.

type report = coppicev1.SandboxReport

const kept, lost, none = "kept", "lost", "none"

// markEnded changes a record to say that its sandbox is not running.
func markEnded(rec *record.Record, state string, r *report) {
	rec.RunBy, rec.Snapshot = "", nil
	rec.Sandbox.State, rec.Sandbox.Report, rec.Sandbox.Node, rec.Sandbox.Checkpoint = state, r, "", ""
	rec.Sandbox.Deadline = nil
}

// markPaused is like markEnded, for a sandbox that can be resumed from a snapshot.
func markPaused(rec *record.Record, snapshot *record.Snapshot, r *report) {
	markEnded(rec, statePaused, r)
	rec.Snapshot, rec.Sandbox.Checkpoint = snapshot, rec.GetSandbox().GetName()+"@"+snapshot.GetCheckpoint()
}

func createdReport(source string) *report {
	return &report{
		Event:       "created",
		Detail:      "it was made from " + source,
		Source:      source,
		AsOf:        timestamppb.Now(),
		Files:       kept,
		Processes:   none,
		Connections: none,
	}
}

func pausedReport(why string, snapshot *record.Snapshot) *report {
	return &report{
		Event: "paused", Detail: why, AsOf: snapshot.GetRootCreated(), Files: kept, Processes: kept, Connections: lost,
	}
}

func forkedReport(parent string, snapshot *record.Snapshot) *report {
	r := pausedReport("it was forked from "+parent, snapshot)
	r.Event, r.Source = "forked", parent
	return r
}

func templateReport(template string, snapshot *record.Snapshot) *report {
	r := pausedReport("it was made from the template "+template, snapshot)
	r.Event, r.Source = "created", template
	return r
}

func rolledBackReport(why string, snapshot *record.Snapshot) *report {
	r := pausedReport(why, snapshot)
	r.Event = "rolled_back"
	return r
}

func stoppedReport(why string, asOf *timestamppb.Timestamp, synced bool) *report {
	return &report{
		Event:                "stopped",
		Detail:               why,
		AsOf:                 asOf,
		Files:                kept,
		Processes:            lost,
		Connections:          lost,
		LaterWritesMayBeLost: !synced,
	}
}

func vmDiedReport(why string) *report {
	return &report{
		Event:                "vm_died",
		Detail:               strings.ToValidUTF8(why, "?"),
		Files:                kept,
		Processes:            lost,
		Connections:          lost,
		LaterWritesMayBeLost: true,
	}
}

// hostDiedReport returns the report for a sandbox whose host died. The root disk's report says whether that was
// restored.
func hostDiedReport(rec *record.Record, root *coppicev1.GetDiskResponse) *report {
	r, last := vmDiedReport("its host ended without pausing it"), root.GetReport().GetLastSession()
	r.Event = "host_died"
	if last.GetEnded() == "restored" &&
		!last.GetEndedAt().AsTime().Before(rec.GetSandbox().GetReport().GetStartedAt().AsTime()) {
		r.Detail = "its disk was restored from the bucket, which may lack even writes that were synced"
		r.AsOf = last.GetSurvivedUntil()
	}
	return r
}
