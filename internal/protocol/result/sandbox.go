package result

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Sandbox is a sandbox, alone or in a list.
type Sandbox struct {
	Name                string        `json:"name"`
	State               string        `json:"state"`
	Runtime             string        `json:"runtime"`
	CPUs                int32         `json:"cpus"`
	Memory              int64         `json:"memory"`
	IdleSeconds         float64       `json:"idle_seconds"`
	SessionLimitSeconds float64       `json:"session_limit_seconds"`
	Created             time.Time     `json:"created"`
	Node                string        `json:"node"`
	MachineDisk         string        `json:"machine_disk"`
	Checkpoint          string        `json:"checkpoint"`
	Report              SandboxReport `json:"report"`
}

// SandboxOf converts the API's sandbox.
func SandboxOf(s *coppicev1.Sandbox) Sandbox {
	settings := s.GetSettings()
	return Sandbox{
		Name:                s.GetName(),
		State:               s.GetState(),
		Runtime:             settings.GetRuntime(),
		CPUs:                settings.GetCpus(),
		Memory:              settings.GetMemory(),
		IdleSeconds:         settings.GetIdle().AsDuration().Seconds(),
		SessionLimitSeconds: settings.GetSessionLimit().AsDuration().Seconds(),
		Created:             s.GetCreated().AsTime(),
		Node:                s.GetNode(),
		MachineDisk:         s.GetMachineDisk(),
		Checkpoint:          s.GetCheckpoint(),
		Report:              SandboxReportOf(s.GetReport()),
	}
}

// SandboxReport says what survived a sandbox's last event. The guest can read the same JSON.
type SandboxReport struct {
	Event                string     `json:"event"`
	Detail               string     `json:"detail"`
	Source               string     `json:"source"`
	Files                string     `json:"files"`
	Processes            string     `json:"processes"`
	Connections          string     `json:"connections"`
	LaterWritesMayBeLost bool       `json:"later_writes_may_be_lost"`
	AsOf                 *time.Time `json:"as_of"`
	StartedAt            *time.Time `json:"started_at"`
}

// SandboxReportOf converts the API's report.
func SandboxReportOf(r *coppicev1.SandboxReport) SandboxReport {
	return SandboxReport{
		Event:                r.GetEvent(),
		Detail:               r.GetDetail(),
		Source:               r.GetSource(),
		Files:                r.GetFiles(),
		Processes:            r.GetProcesses(),
		Connections:          r.GetConnections(),
		LaterWritesMayBeLost: r.GetLaterWritesMayBeLost(),
		AsOf:                 OptionalTime(r.GetAsOf()),
		StartedAt:            OptionalTime(r.GetStartedAt()),
	}
}

// Egress is what a sandbox may reach, and what it has tried to reach.
type Egress struct {
	Allow     []string         `json:"allow"`
	Secrets   []Secret         `json:"secrets"`
	Decisions []EgressDecision `json:"decisions"`
}

// Secret names a secret, and never holds its value.
type Secret struct {
	Host    string `json:"host"`
	Header  string `json:"header"`
	Missing bool   `json:"missing"`
}

// EgressDecision is the proxy's decision on one request or tunnel.
type EgressDecision struct {
	Time     time.Time `json:"time"`
	Target   string    `json:"target"`
	Allowed  bool      `json:"allowed"`
	Brokered bool      `json:"brokered"`
	Reason   string    `json:"reason"`
}

// EgressOf converts the API's egress.
func EgressOf(e *coppicev1.Egress) Egress {
	return Egress{
		Allow: append([]string{}, e.GetAllow()...),
		Secrets: List(e.GetSecrets(), func(s *coppicev1.Secret) Secret {
			return Secret{Host: s.GetHost(), Header: s.GetHeader(), Missing: s.GetMissing()}
		}),
		Decisions: List(e.GetDecisions(), func(d *coppicev1.EgressDecision) EgressDecision {
			return EgressDecision{
				Time:     d.GetTime().AsTime(),
				Target:   d.GetTarget(),
				Allowed:  d.GetAllowed(),
				Brokered: d.GetBrokered(),
				Reason:   d.GetReason(),
			}
		}),
	}
}
