package node

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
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

// recordMounting gives the victim a files disk with the checkpoints "users", "kept" and "pause", and a paused sandbox
// or a template that mounts it.
func (s *site) recordMounting(name, template, disk string) {
	ctx := s.t.Context()
	text := func(at *timestamppb.Timestamp) string { return at.AsTime().Format(time.RFC3339Nano) }
	made := must(s.victim.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: disk})).GetDisk()
	states := map[string]string{}
	for _, checkpoint := range []string{"users", "kept", "pause"} {
		c := must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: disk, Name: checkpoint}))
		states[checkpoint] = fmt.Sprintf(`{"workspaces": [{"path": "/w", "checkpoint": %q, "checkpointCreated": %q}]}`,
			disk+"@"+checkpoint, text(c.GetCheckpoint().GetCreated()))
	}
	s.recordSandbox(name, fmt.Sprintf(`"templateName": %q, "snapshot": %s, "checkpoints": {"kept": %s},
		"workspaceDisks": {"/w": {"created": %q}}`, template, states["pause"], states["kept"], text(made.GetCreated())),
		fmt.Sprintf(`"state": "paused", "machineDisk": "gone", "workspaces": [{"ref": %q, "path": "/w"}]`, disk))
}

func TestCallsOnDisksLeaveTheWorkspacesThatStoredMemoryNeeds(t *testing.T) {
	s, ctx, hour := newSite(t), t.Context(), durationpb.New(time.Hour)
	remove := func(as *client.Client, ref string) error {
		_, err := as.Remove(ctx, &coppicev1.RemoveRequest{Ref: ref, Purge: true})
		return err
	}
	s.recordMounting("box", "", "project")
	require.NoError(t, remove(s.victim, "project@users"))
	s.recordMounting("template-ready", "ready", "frozen")

	for ref, advice := range map[string]string{
		"project": "sandbox rm box'", "project@kept": "sandbox rm box@kept", "project@pause": "sandbox rm box'",
		"frozen": "template rm ready",
	} {
		require.ErrorContains(t, remove(s.victim, ref), advice)
		_, err := s.victim.Update(ctx, &coppicev1.UpdateRequest{Ref: ref, Ttl: hour})
		if ref == "project" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, "cannot expire")
		}
	}

	answer, _ := s.askS3(s.owner, "", "DELETE /project", "")
	require.Contains(t, answer, "sandbox rm box")

	t.Log("a token for the disk alone is refused too, and is not told the sandbox's name")
	token := s.token("victim", &coppicev1.CreateTokenRequest{Ref: new("project")}).GetSecret()
	require.ErrorContains(t, remove(s.client(client.Options{Server: s.control, Token: token}), "project@kept"),
		"stored memory of a sandbox;")

	t.Log("a later disk of the same name is not needed")
	must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "project", Force: true}))
	must(s.victim.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: "project"}))
	require.NoError(t, remove(s.victim, "project"))

	t.Log("a sandbox needs nothing once its root has gone, and a later one of its name has its own needs")
	must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "template-ready", Force: true}))
	require.NoError(t, remove(s.victim, "frozen"))
	s.recordMounting("template-ready", "ready", "second")
	require.ErrorContains(t, remove(s.victim, "second"), "template rm ready")
}

func TestANewTenantDoesNotInheritSandboxLimits(t *testing.T) {
	s, ctx := newSite(t), t.Context()
	inTenant := s.client(client.Options{DataDir: s.dir, Tenant: "again"})
	limit := func() int64 {
		return must(inTenant.GetSandboxLimits(ctx, &coppicev1.GetSandboxLimitsRequest{})).GetLimits().GetSandboxes()
	}
	must(s.admin.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: "again"}))
	must(inTenant.SetSandboxLimits(ctx, &coppicev1.SetSandboxLimitsRequest{Sandboxes: new(int64(3))}))
	for _, as := range []*client.Client{s.admin, s.victim} {
		_, err := as.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: "again"})
		require.Error(t, err)
		require.EqualValues(t, 3, limit())
	}

	must(s.admin.RemoveTenant(ctx, &coppicev1.RemoveTenantRequest{Name: "again"}))
	must(s.admin.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: "again"}))
	require.Zero(t, limit())
}

func TestASandboxsSecretsGoWithItsRootDiskOrItsTenant(t *testing.T) {
	s, ctx := newSite(t), t.Context()
	giveSecrets := func(name string) (path string) {
		s.recordSandbox(name, `"templateName": ""`, `"state": "stopped", "machineDisk": "gone"`)
		path = filepath.Join(s.dir, "sandboxes", "secrets", "00")
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, nil, 0o600))
		return path
	}
	first := giveSecrets("first")
	must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "first"}))
	require.NoFileExists(t, first)
	second := giveSecrets("second")
	must(s.admin.RemoveTenant(ctx, &coppicev1.RemoveTenantRequest{Name: "victim", Force: true}))
	require.NoFileExists(t, second)
}
