package node

import (
	"net/http"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/sandbox"
)

// recordPaused gives the victim the disks and the record of a paused sandbox, or of a template. The disks have the
// checkpoints "users", "kept" and "pause".
func (s *site) recordPaused(name, template string) {
	ctx, machine, own := s.t.Context(), name+"-vm", map[string]string{sandbox.OwnLabel: name}
	s.recordSandbox(name, `"templateName": "`+template+`", "snapshot": {"checkpoint": "pause"},
		"checkpoints": {"kept": {}}`, `"state": "paused", "machineDisk": "`+machine+`"`)
	must(s.victim.CreateDisk(ctx,
		&coppicev1.CreateDiskRequest{Name: machine, Kind: "block", Size: 1 << 20, Labels: own}))
	for _, disk := range []string{name, machine} {
		must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: disk, Name: "users"}))
		must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: disk, Name: "kept"}))
		must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: disk, Name: "pause", Labels: own}))
	}
}

func TestCallsOnDisksLeaveWhatASandboxNeeds(t *testing.T) {
	s, ctx, hour := newSite(t), t.Context(), durationpb.New(time.Hour)
	s.recordPaused("box", "")
	s.recordPaused("template-ready", "ready")
	refused := func(why string, err error) {
		t.Helper()
		require.ErrorContains(t, err, why)
		require.Equal(t, connect.CodeFailedPrecondition, connect.CodeOf(err))
	}

	for ref, advice := range map[string]string{
		"box": "sandbox rm box'", "box@pause": "sandbox stop box", "box@kept": "sandbox rm box@kept",
		"box-vm": "sandbox rm box'", "box-vm@pause": "sandbox stop box", "box-vm@kept": "sandbox rm box@kept",
		"template-ready": "template rm ready", "template-ready-vm": "template rm ready",
		"template-ready@pause": "template rm ready", "template-ready-vm@pause": "template rm ready",
	} {
		for _, purge := range []bool{false, true} {
			_, err := s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: ref, Purge: purge})
			refused(advice, err)
		}
		_, err := s.victim.Update(ctx, &coppicev1.UpdateRequest{Ref: ref, Ttl: hour})
		refused("cannot expire", err)
		must(s.victim.Update(ctx, &coppicev1.UpdateRequest{Ref: ref, Ttl: durationpb.New(0)}))
	}
	_, err := s.victim.ResizeDisk(ctx, &coppicev1.ResizeDiskRequest{Name: "box-vm", Size: 4096, Shrink: true})
	refused("its size is fixed", err)
	answer, status := s.askS3(s.owner, "", "DELETE /box", "")
	require.GreaterOrEqual(t, status, http.StatusBadRequest, answer)
	must(s.victim.GetSandbox(ctx, &coppicev1.GetSandboxRequest{Name: "box"}))

	t.Log("a user is never given a checkpoint that the next pause would purge")
	for _, unchanged := range []bool{false, true} {
		made := must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: "box", IfChanged: true}))
		require.NotEqual(t, "pause", made.GetCheckpoint().GetName())
		require.Equal(t, unchanged, made.GetUnchanged())
	}

	t.Log("the rest can be removed, and so can anything by force or through its sandbox")
	must(s.victim.Update(ctx, &coppicev1.UpdateRequest{Ref: "box@users", Ttl: hour}))
	must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "box@users"}))
	must(s.victim.RemoveSandbox(ctx, &coppicev1.RemoveSandboxRequest{Name: "box"}))
	must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "template-ready", Force: true}))

	t.Log("a later disk of the same name is not the template's")
	must(s.victim.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: "template-ready", Kind: "block", Size: 1 << 20}))
	must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "template-ready"}))
}
