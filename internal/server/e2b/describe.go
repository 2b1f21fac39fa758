package e2b

import (
	"cmp"
	"context"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const stateRunning, statePaused = "running", "paused"

// sandboxInfo is a sandbox as every route gives it. Only the routes that connect to one give its tokens.
type sandboxInfo struct {
	SandboxID   string            `json:"sandboxID"`
	TemplateID  string            `json:"templateID"`
	Alias       string            `json:"alias,omitempty"`
	ClientID    string            `json:"clientID"`
	EnvdVersion string            `json:"envdVersion"`
	Domain      string            `json:"domain"`
	State       string            `json:"state"`
	StartedAt   time.Time         `json:"startedAt"`
	EndAt       time.Time         `json:"endAt"`
	CPUCount    int32             `json:"cpuCount"`
	MemoryMB    int64             `json:"memoryMB"`
	DiskSizeMB  int64             `json:"diskSizeMB"`
	Metadata    map[string]string `json:"metadata,omitempty"`
	Lifecycle   lifecycle         `json:"lifecycle"`
	// A paused sandbox is kept for ever, which the SDKs need these to say with null.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`

	EnvdAccessToken    string `json:"envdAccessToken,omitempty"`
	TrafficAccessToken string `json:"trafficAccessToken,omitempty"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

// describe calls a sandbox paused if it has stopped or died, since connecting to it then starts it.
func (r *request) describe(s *coppicev1.Sandbox) sandboxInfo {
	settings := s.GetSettings()
	info := sandboxInfo{
		SandboxID: s.GetName(), TemplateID: s.GetTemplate(), Alias: s.GetTemplate(), ClientID: "coppice",
		EnvdVersion: envdVersion, Domain: r.gateway.domainFor(r.Request), State: statePaused,
		StartedAt: cmp.Or(s.GetReport().GetStartedAt(), s.GetCreated()).AsTime(),
		EndAt:     cmp.Or(s.GetDeadline(), s.GetReport().GetAsOf(), s.GetCreated()).AsTime(),
		CPUCount:  settings.GetCpus(), MemoryMB: settings.GetMemory() >> 20, DiskSizeMB: s.GetDiskSize() >> 20,
		Metadata: settings.GetLabels(), Lifecycle: lifecycle{AutoResume: true, OnTimeout: "pause"},
	}
	if s.GetState() == stateRunning {
		info.State = stateRunning
	}
	if s.GetState() == stateRunning && s.GetDeadline() == nil {
		info.EndAt = info.StartedAt.AddDate(100, 0, 0) // The SDKs have no way to say "never".
	}
	if settings.GetAtLimit() == "remove" {
		info.Lifecycle.OnTimeout = "kill"
	}
	return info
}

// describeWithTokens also gives the tokens with which the caller can use the sandbox.
func (r *request) describeWithTokens(ctx context.Context, s *coppicev1.Sandbox) (info sandboxInfo, err error) {
	info = r.describe(s)
	granted := grant{Token: r.token, Name: s.GetName(), ID: s.GetId()}
	if info.EnvdAccessToken, err = r.gateway.seal(ctx, granted, forEnvd); err != nil {
		return info, err
	}
	r.gateway.issued.Add(info.EnvdAccessToken, granted, 1)
	info.TrafficAccessToken, err = r.gateway.seal(ctx, granted, forPorts)
	return info, err
}
