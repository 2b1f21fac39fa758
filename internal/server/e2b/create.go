package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/lru"
)

// newSandbox is the body of a request to create a sandbox.
type newSandbox struct {
	TemplateID          string            `json:"templateID"`
	Timeout             *int32            `json:"timeout"`
	CPUCount            int32             `json:"cpuCount"`
	MemoryMB            int32             `json:"memoryMB"`
	AutoPause           bool              `json:"autoPause"`
	AutoPauseMemory     *bool             `json:"autoPauseMemory"`
	Metadata            map[string]string `json:"metadata"`
	EnvVars             map[string]string `json:"envVars"`
	AllowInternetAccess *bool             `json:"allow_internet_access"`
	Network             network           `json:"network"`
	VolumeMounts        []volumeMount     `json:"volumeMounts"`

	// These are refused.
	PausedRetentionSeconds *int           `json:"pausedRetentionSeconds"`
	IAM                    map[string]any `json:"iam"`
}

// volumeMount is a writable workspace. A volume's name is that of a files disk.
type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

type network struct {
	AllowPublicTraffic bool     `json:"allowPublicTraffic"`
	AllowOut           []string `json:"allowOut"`
	DenyOut            []string `json:"denyOut"`
}

// UnmarshalJSON refuses any other option, since to ignore one could leave a sandbox less protected than was meant.
func (n *network) UnmarshalJSON(text []byte) error {
	type plain network
	var options map[string]any
	if err := json.Unmarshal(text, &options); err != nil {
		return err
	}
	for name, value := range options {
		if value != nil && !slices.Contains([]string{"allowPublicTraffic", "allowOut", "denyOut"}, name) {
			return unsupported("the network option " + name)
		}
	}
	return json.Unmarshal(text, (*plain)(n))
}

const allTraffic = "0.0.0.0/0"

func isFalse(option *bool) bool { return option != nil && !*option }

// limitOf turns a timeout in seconds into a session limit, which is at least a second.
func limitOf(seconds *int32) *durationpb.Duration {
	const defaultSeconds = 300
	return durationpb.New(time.Duration(max(1, *cmp.Or(seconds, new(int32(defaultSeconds))))) * time.Second)
}

func variablesOf(values map[string]string) (env []string) {
	for _, name := range slices.Sorted(maps.Keys(values)) {
		env = append(env, name+"="+values[name])
	}
	return env
}

func (n newSandbox) translate() (*coppicev1.CreateSandboxRequest, error) {
	switch {
	case n.TemplateID == "":
		return nil, invalid("templateID is missing")
	case n.PausedRetentionSeconds != nil:
		return nil, unsupported("a retention time for paused sandboxes")
	case len(n.IAM) > 0:
		return nil, unsupported("IAM tokens")
	case slices.ContainsFunc(n.Network.DenyOut, func(denied string) bool { return denied != allTraffic }):
		return nil, unsupported("denying some addresses; deny all traffic, and allow the hosts that are needed")
	}
	request := &coppicev1.CreateSandboxRequest{
		Template:             n.TemplateID,
		WithoutTemplateRules: isFalse(n.AllowInternetAccess) || len(n.Network.DenyOut) > 0,
		Settings: &coppicev1.SandboxSettings{
			Cpus: n.CPUCount, Memory: int64(n.MemoryMB) << 20, Env: variablesOf(n.EnvVars), Labels: n.Metadata,
			SessionLimit: limitOf(n.Timeout), AtLimit: "remove", PublicPorts: n.Network.AllowPublicTraffic,
		},
	}
	if n.AutoPause && isFalse(n.AutoPauseMemory) {
		request.Settings.AtLimit = "stop"
	} else if n.AutoPause {
		request.Settings.AtLimit = "pause"
	}
	for _, volume := range n.VolumeMounts {
		request.Workspaces = append(request.Workspaces, &coppicev1.Workspace{Ref: volume.Name, Path: volume.Path})
	}
	for _, allowed := range n.Network.AllowOut {
		if allowed == allTraffic {
			allowed = "*"
		}
		request.Allow = append(request.Allow, allowed)
	}
	return request, nil
}

func (r *request) create(ctx context.Context) (reply, error) {
	var body newSandbox
	if err := r.decode(&body); err != nil {
		return reply{}, err
	}
	request, err := body.translate()
	if err != nil {
		return reply{}, err
	}
	made, err := r.gateway.creations.once(r.token, r.Header.Get("Idempotency-Key"), func() (*coppicev1.Sandbox, error) {
		return r.client.BootSandbox(context.WithoutCancel(ctx), request, nil, nil) // A retry may be waiting for it.
	})
	if err != nil {
		return reply{}, err
	}
	info, err := r.describeWithTokens(ctx, made)
	return reply{http.StatusCreated, info}, err
}

// creations remembers the latest requests that had an idempotency key, so that a retry makes no second sandbox.
type creations struct {
	mu    sync.Mutex
	byKey *lru.Cache[[2]string, creation]
}

type creation = func() (*coppicev1.Sandbox, error)

func newCreations() *creations {
	const remembered = 1000
	return &creations{byKey: lru.New[[2]string, creation](remembered, nil)}
}

func (c *creations) once(token, key string, create creation) (*coppicev1.Sandbox, error) {
	if key == "" {
		return create()
	}
	c.mu.Lock()
	first, isRetry := c.byKey.Get([2]string{token, key})
	if !isRetry {
		first = sync.OnceValues(create)
		c.byKey.Add([2]string{token, key}, first, 1)
	}
	c.mu.Unlock()
	made, err := first()
	if err != nil {
		c.byKey.Remove([2]string{token, key})
	}
	return made, err
}
