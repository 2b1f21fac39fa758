package e2b

import (
	"context"
	"net/http"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// This file has the routes that are about one sandbox.

func (r *request) get(ctx context.Context) (reply, error) {
	s, err := r.sandbox(ctx)
	return reply{http.StatusOK, r.describe(s)}, err
}

func (r *request) kill(ctx context.Context) (reply, error) {
	_, err := r.client.RemoveSandbox(ctx, &coppicev1.RemoveSandboxRequest{Name: r.PathValue("id")})
	return noContent, err
}

// options are the bodies of the routes in this file. Memory is false to pause, resume or save only the files.
type options struct {
	Timeout  *int32 `json:"timeout"`
	Memory   *bool  `json:"memory"`
	Count    int32  `json:"count"`
	Name     string `json:"name"`
	CPUCount int32  `json:"cpuCount"`
	MemoryMB int32  `json:"memoryMB"`
}

func (r *request) connect(ctx context.Context) (reply, error) {
	var body options
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	if body.CPUCount != 0 || body.MemoryMB != 0 {
		return reply{}, unsupported("changing a sandbox's CPUs or memory")
	}
	name := r.PathValue("id")
	limited, err := r.client.SetSessionLimit(ctx,
		&coppicev1.SetSessionLimitRequest{Name: name, Limit: limitOf(body.Timeout), OnlyExtend: true})
	if err != nil {
		return reply{}, err
	}
	status := http.StatusOK
	if limited.GetSandbox().GetState() != stateRunning {
		status = http.StatusCreated
	}
	if limited.GetSandbox().GetState() == statePaused && isFalse(body.Memory) {
		if _, err := r.client.StopSandbox(ctx, &coppicev1.StopSandboxRequest{Name: name}); err != nil {
			return reply{}, err
		}
	}
	started, err := r.client.StartSandbox(ctx, &coppicev1.StartSandboxRequest{Name: name})
	if err != nil {
		return reply{}, err
	}
	info, err := r.describeWithTokens(ctx, started.GetSandbox())
	return reply{status, info}, err
}

func (r *request) setTimeout(ctx context.Context) (reply, error) {
	var body options
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	if body.Timeout == nil || *body.Timeout < 0 {
		return reply{}, invalid("timeout must be a number of seconds, and not negative")
	}
	_, err := r.client.SetSessionLimit(ctx,
		&coppicev1.SetSessionLimitRequest{Name: r.PathValue("id"), Limit: limitOf(body.Timeout)})
	return noContent, err
}

func (r *request) pause(ctx context.Context) (reply, error) {
	var body options
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	s, err := r.sandbox(ctx)
	switch {
	case err != nil:
	case s.GetState() != stateRunning:
		err = failure(connect.CodeAlreadyExists, "the sandbox is not running")
	case isFalse(body.Memory):
		_, err = r.client.StopSandbox(ctx, &coppicev1.StopSandboxRequest{Name: s.GetName()})
	default:
		_, err = r.client.PauseSandbox(ctx, &coppicev1.PauseSandboxRequest{Name: s.GetName()})
	}
	return noContent, err
}

func (r *request) fork(ctx context.Context) (reply, error) {
	var body options
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	forked, err := r.client.ForkSandbox(ctx, &coppicev1.ForkSandboxRequest{
		Source: r.PathValue("id"), Count: body.Count, SessionLimit: limitOf(body.Timeout),
	})
	if err != nil {
		return reply{}, err
	}
	var results []map[string]sandboxInfo
	for _, s := range forked.GetSandboxes() {
		info, err := r.describeWithTokens(ctx, s)
		if err != nil {
			return reply{}, err
		}
		results = append(results, map[string]sandboxInfo{"sandbox": info})
	}
	return reply{http.StatusCreated, results}, nil
}

// snapshotInfo is a template, as E2B's snapshots are.
type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
}

func snapshotOf(t *coppicev1.Template) snapshotInfo {
	return snapshotInfo{SnapshotID: t.GetName(), Names: []string{t.GetName()}}
}

func (r *request) createSnapshot(ctx context.Context) (reply, error) {
	var body options
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	if isFalse(body.Memory) {
		return reply{}, unsupported("a snapshot without memory")
	}
	made, err := r.client.CreateTemplate(ctx,
		&coppicev1.CreateTemplateRequest{Name: body.Name, Sandbox: r.PathValue("id")})
	return reply{http.StatusCreated, snapshotOf(made.GetTemplate())}, err
}

func (r *request) removeTemplate(ctx context.Context) (reply, error) {
	_, err := r.client.RemoveTemplate(ctx, &coppicev1.RemoveTemplateRequest{Name: r.PathValue("template")})
	return noContent, err
}
