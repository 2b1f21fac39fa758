package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"regexp"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// A template is a fork that stays paused. Its record and its disks are those of a sandbox.

// templatePrefix begins the name of each template's root disk.
const templatePrefix = "template-"

var templateName = regexp.MustCompile(`^[\w.:-]{1,128}$`)

// templateDisk returns the name of a template's root disk. A name that no disk could have is replaced by its hash.
func templateDisk(name string) (string, error) {
	if !templateName.MatchString(name) {
		return "", invalid(`%.80q is not a template's name: use 1 to 128 letters, digits and characters of "._:-"`,
			name)
	}
	disk := templatePrefix + name
	if engine.CheckName(disk) != nil {
		digest := sha256.Sum256([]byte(name))
		disk = templatePrefix + hex.EncodeToString(digest[:12])
	}
	return disk, nil
}

func (h *Host) findTemplate(ctx context.Context, name string, want right) (*box, error) {
	disk, err := templateDisk(name)
	if err != nil {
		return nil, err
	}
	b, err := h.findRecord(ctx, disk, want)
	if isCode(err, connect.CodeNotFound) || err == nil && b.rec.GetTemplateName() != name {
		return nil, failure(connect.CodeNotFound, "there is no template %q; 'coppice template create' makes one", name)
	}
	return b, err
}

func (b *box) describeTemplate(c caller) *coppicev1.Template {
	return &coppicev1.Template{
		Name: b.rec.GetTemplateName(), Disk: b.name, Settings: c.visibleSettings(b.settings()), Allow: b.rec.GetAllow(),
		Created: b.rec.GetSandbox().GetCreated(), Source: b.rec.GetSandbox().GetReport().GetSource(),
		Workspaces: b.workspaces(),
	}
}

func (h service) CreateTemplate(
	ctx context.Context, r *coppicev1.CreateTemplateRequest,
) (*coppicev1.CreateTemplateResponse, error) {
	name := cmp.Or(r.GetName(), newID()[:20])
	disk, err := templateDisk(name)
	if err != nil {
		return nil, err
	}
	source, s, unlock, err := h.lockSandbox(ctx, r.GetSandbox(), mayWrite)
	if err != nil {
		return nil, err
	}
	defer unlock()
	plan := forkPlan{name: disk, model: proto.CloneOf(source.rec)}
	plan.model.TemplateName, plan.model.Secrets = name, nil
	plan.model.Sandbox.Settings = templateSettings(source.settings())
	if err := source.captureToFork(ctx, s, &plan); err != nil {
		return nil, err
	}
	plan.report = forkedReport(source.name, plan.snapshot)
	response := &coppicev1.CreateTemplateResponse{}
	_, err = source.fork(ctx, plan, func(made []*box) error {
		response.Template = made[0].describeTemplate(callerOf(ctx))
		return nil
	})
	if isCode(err, connect.CodeAlreadyExists) {
		return nil, failure(connect.CodeAlreadyExists, "the template %q, or its disk %s, already exists", name, disk)
	}
	return response, err
}

// createFromTemplate takes no lock on the template, which never changes. If that is removed meanwhile, a branch fails.
func (h *Host) createFromTemplate(
	ctx context.Context, r *coppicev1.CreateSandboxRequest,
) ([]*coppicev1.Sandbox, error) {
	if r.GetSource() != "" || len(r.GetKernel())+len(r.GetInitrd()) > 0 {
		return nil, invalid("a template has its own root disk, kernel and initrd")
	}
	c := callerOf(ctx)
	template, err := h.findTemplate(ctx, r.GetTemplate(), mayWrite)
	if err != nil {
		return nil, err
	}
	if template.state() != statePaused {
		return nil, refused("the creation of the template %s has not finished; if it was interrupted, remove it",
			r.GetTemplate())
	}
	if err := template.verify(ctx); err != nil {
		return nil, err
	}
	settings, err := addSettings(template.settings(), r.GetSettings())
	if err != nil {
		return nil, err
	}
	plan := forkPlan{name: r.GetName(), snapshot: template.rec.GetSnapshot(), model: proto.CloneOf(template.rec)}
	plan.report = templateReport(r.GetTemplate(), plan.snapshot)
	plan.model.TemplateName, plan.model.Sandbox.Template = "", r.GetTemplate()
	if plan.model.Sandbox.Settings, err = h.completeSettings(c, settings); err != nil {
		return nil, err
	}
	rules := &coppicev1.SetEgressRequest{Allow: r.GetAllow(), RevokeAll: r.GetWithoutTemplateRules()}
	if err := changeRules(c, plan.model, rules); err != nil {
		return nil, err
	}
	if err := h.addWorkspaces(ctx, plan.model, r.GetWorkspaces()); err != nil {
		return nil, err
	}
	if err := template.branchWorkspaces(ctx, &plan); err != nil {
		return nil, err
	}
	return template.fork(ctx, plan, func(made []*box) error { return made[0].launch(ctx) })
}

func (h service) GetTemplate(
	ctx context.Context, r *coppicev1.GetTemplateRequest,
) (*coppicev1.GetTemplateResponse, error) {
	b, err := h.findTemplate(ctx, r.GetName(), mayRead)
	if err != nil {
		return nil, err
	}
	return &coppicev1.GetTemplateResponse{Template: b.describeTemplate(callerOf(ctx))}, nil
}

func (h service) ListTemplates(
	ctx context.Context, r *coppicev1.ListTemplatesRequest,
) (*coppicev1.ListTemplatesResponse, error) {
	boxes, next, err := h.listReadable(ctx, r, (*box).isTemplate)
	response := &coppicev1.ListTemplatesResponse{NextCursor: next}
	for _, b := range boxes {
		response.Templates = append(response.Templates, b.describeTemplate(callerOf(ctx)))
	}
	return response, err
}

func (h service) RemoveTemplate(
	ctx context.Context, r *coppicev1.RemoveTemplateRequest,
) (*coppicev1.RemoveTemplateResponse, error) {
	disk, err := templateDisk(r.GetName())
	if err != nil {
		return nil, err
	}
	unlock, err := h.lock(ctx, callerOf(ctx).key(disk))
	if err != nil {
		return nil, err
	}
	defer unlock()
	b, err := h.findTemplate(ctx, r.GetName(), mayWrite)
	if err != nil {
		return nil, err
	}
	ctx = context.WithoutCancel(ctx)
	if err := b.remove(ctx, callerOf(ctx).Client); err != nil {
		return nil, err
	}
	b.removeBranches(ctx, callerOf(ctx).Client)
	return &coppicev1.RemoveTemplateResponse{}, nil
}
