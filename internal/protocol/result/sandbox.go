package result

import (
	"cmp"
	"maps"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Sandbox is a sandbox, alone or in a list.
type Sandbox struct {
	Name                string            `json:"name"`
	ID                  string            `json:"id"`
	State               string            `json:"state"`
	Template            string            `json:"template"`
	Labels              map[string]string `json:"labels"`
	Runtime             string            `json:"runtime"`
	CPUs                int32             `json:"cpus"`
	Memory              int64             `json:"memory"`
	IdleSeconds         float64           `json:"idle_seconds"`
	SessionLimitSeconds float64           `json:"session_limit_seconds"`
	AtLimit             string            `json:"at_limit"`
	Deadline            *time.Time        `json:"deadline"`
	PublicPorts         bool              `json:"public_ports"`
	Created             time.Time         `json:"created"`
	Node                string            `json:"node"`
	MachineDisk         string            `json:"machine_disk"`
	Checkpoint          string            `json:"checkpoint"`
	Checkpoints         []string          `json:"checkpoints"`
	Workspaces          []Workspace       `json:"workspaces"`
	Report              SandboxReport     `json:"report"`
}

// SandboxOf converts the API's sandbox.
func SandboxOf(s *coppicev1.Sandbox) Sandbox {
	settings, labels := s.GetSettings(), map[string]string{}
	maps.Copy(labels, settings.GetLabels())
	return Sandbox{
		Name:                s.GetName(),
		ID:                  s.GetId(),
		State:               s.GetState(),
		Template:            s.GetTemplate(),
		Labels:              labels,
		Runtime:             settings.GetRuntime(),
		CPUs:                settings.GetCpus(),
		Memory:              settings.GetMemory(),
		IdleSeconds:         settings.GetIdle().AsDuration().Seconds(),
		SessionLimitSeconds: settings.GetSessionLimit().AsDuration().Seconds(),
		AtLimit:             cmp.Or(settings.GetAtLimit(), "pause"),
		Deadline:            OptionalTime(s.GetDeadline()),
		PublicPorts:         settings.GetPublicPorts(),
		Created:             s.GetCreated().AsTime(),
		Node:                s.GetNode(),
		MachineDisk:         s.GetMachineDisk(),
		Checkpoint:          s.GetCheckpoint(),
		Checkpoints:         append([]string{}, s.GetCheckpoints()...),
		Workspaces:          List(s.GetWorkspaces(), workspaceOf),
		Report:              SandboxReportOf(s.GetReport()),
	}
}

// Workspace is a files disk that a guest mounts.
type Workspace struct {
	Ref      string `json:"ref"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only"`
}

func workspaceOf(w *coppicev1.Workspace) Workspace {
	return Workspace{Ref: w.GetRef(), Path: w.GetPath(), ReadOnly: w.GetReadOnly()}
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

// Template is a template, alone or in a list.
type Template struct {
	Name       string      `json:"name"`
	Disk       string      `json:"disk"`
	Runtime    string      `json:"runtime"`
	CPUs       int32       `json:"cpus"`
	Memory     int64       `json:"memory"`
	Env        []string    `json:"env"`
	User       string      `json:"user"`
	Dir        string      `json:"dir"`
	Allow      []string    `json:"allow"`
	Workspaces []Workspace `json:"workspaces"`
	Created    time.Time   `json:"created"`
}

// TemplateOf converts the API's template.
func TemplateOf(t *coppicev1.Template) Template {
	s := t.GetSettings()
	return Template{
		Name: t.GetName(), Disk: t.GetDisk(), Runtime: s.GetRuntime(), CPUs: s.GetCpus(), Memory: s.GetMemory(),
		Env: append([]string{}, s.GetEnv()...), User: s.GetUser(), Dir: s.GetDir(),
		Allow: append([]string{}, t.GetAllow()...), Created: t.GetCreated().AsTime(),
		Workspaces: List(t.GetWorkspaces(), workspaceOf),
	}
}

// Command is a command in a sandbox.
type Command struct {
	ID       string    `json:"id"`
	PID      int32     `json:"pid"`
	Command  []string  `json:"command"`
	User     string    `json:"user"`
	Terminal bool      `json:"terminal"`
	Started  time.Time `json:"started"`
	// Status is nil while it runs.
	Status *int32 `json:"status"`
}

// CommandOf converts the API's command.
func CommandOf(c *coppicev1.Command) Command {
	command := Command{
		ID: c.GetId(), PID: c.GetPid(), Command: c.GetCommand(), User: c.GetUser(), Terminal: c.GetTerminal(),
		Started: c.GetStarted().AsTime(),
	}
	if c.GetExit() != nil {
		command.Status = new(c.GetExit().GetStatus())
	}
	return command
}

// SandboxResources are totals over a tenant's running sandboxes.
type SandboxResources struct {
	Sandboxes int64 `json:"sandboxes"`
	CPUs      int64 `json:"cpus"`
	Memory    int64 `json:"memory"`
}

// SandboxResourcesOf converts the API's totals.
func SandboxResourcesOf(r *coppicev1.SandboxResources) SandboxResources {
	return SandboxResources{Sandboxes: r.GetSandboxes(), CPUs: r.GetCpus(), Memory: r.GetMemory()}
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
