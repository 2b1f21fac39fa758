package sandbox

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

const (
	defaultMemory, minMemory, maxMemory = 256 << 20, 64 << 20, 1 << 40
	maxCPUs                             = 32
	maxBootArgs                         = 1024
	// maxSettingsBytes bounds a sandbox's variables and labels.
	maxSettingsBytes = 256 << 10
)

// completeSettings checks settings, and fills in their defaults.
func (h *Host) completeSettings(c caller, given *coppicev1.SandboxSettings) (*coppicev1.SandboxSettings, error) {
	s := cmp.Or(proto.CloneOf(given), &coppicev1.SandboxSettings{})
	s.Runtime = strings.ToLower(strings.TrimSpace(cmp.Or(s.GetRuntime(), h.opts.Runtime)))
	s.Cpus = cmp.Or(s.GetCpus(), 1)
	s.Memory = cmp.Or(s.GetMemory(), defaultMemory)
	switch {
	case s.GetRuntime() == "":
		return nil, invalid("the runtime must be given, as firecracker or qemu, since the server has no default")
	case h.runtimes[s.GetRuntime()] == nil:
		return nil, invalid("the runtime must be firecracker or qemu, not %.40q", s.GetRuntime())
	case s.GetCpus() < 1 || s.GetCpus() > maxCPUs:
		return nil, invalid("a sandbox must have 1 to %d CPUs", maxCPUs)
	case s.GetMemory() < minMemory || s.GetMemory() > maxMemory:
		return nil, invalid("a sandbox must have from 64 MiB to 1 TiB of memory")
	case len(s.GetBootArgs()) > maxBootArgs || strings.ContainsFunc(s.GetBootArgs(), unicode.IsControl):
		return nil, invalid("boot arguments must be one line of at most %d bytes", maxBootArgs)
	case len(s.GetDevices()) > 0 && s.GetRuntime() != "qemu":
		return nil, invalid("only the runtime qemu takes devices")
	case !slices.Contains([]string{"", actionPause, actionStop, actionRemove}, s.GetAtLimit()):
		return nil, invalid("at its session limit a sandbox can pause, stop or remove, not %.40q", s.GetAtLimit())
	case proto.Size(s) > maxSettingsBytes:
		return nil, invalid("a sandbox's variables and labels must total at most %d KiB", maxSettingsBytes>>10)
	}
	err := cmp.Or(checkTimeLimit(s.GetIdle()), checkTimeLimit(s.GetSessionLimit()), checkVariables(s.GetEnv()))
	if err != nil {
		return nil, err
	}
	s.Memory = (s.GetMemory() + chunkSize - 1) / chunkSize * chunkSize
	if len(s.GetDevices()) > 0 {
		return s, c.require(mayAdminister, "a device")
	}
	if s.GetPublicPorts() {
		return s, c.require(mayManage, "making ports public")
	}
	return s, c.require(mayWrite, "")
}

func checkTimeLimit(d *durationpb.Duration) error {
	if d.AsDuration() != 0 && d.AsDuration() < time.Second {
		return invalid("an idle time or a session limit must be at least a second")
	}
	return nil
}

// addSettings returns a template's settings, with those given for a new sandbox added.
func addSettings(template, given *coppicev1.SandboxSettings) (*coppicev1.SandboxSettings, error) {
	s := cmp.Or(proto.CloneOf(given), &coppicev1.SandboxSettings{})
	if differs(s.GetRuntime(), template.GetRuntime()) || differs(s.GetCpus(), template.GetCpus()) ||
		differs(s.GetMemory(), template.GetMemory()) || differs(s.GetBootArgs(), template.GetBootArgs()) ||
		len(s.GetDevices()) > 0 {
		return nil, invalid("a template has already booted, so its runtime, CPUs, memory, boot arguments and devices " +
			"cannot be changed; create another template")
	}
	s.Runtime, s.BootArgs, s.Devices = template.GetRuntime(), template.GetBootArgs(), template.GetDevices()
	s.Cpus, s.Memory = template.GetCpus(), template.GetMemory()
	s.Env = slices.Concat(template.GetEnv(), s.GetEnv())
	s.User, s.Dir = cmp.Or(s.GetUser(), template.GetUser()), cmp.Or(s.GetDir(), template.GetDir())
	return s, nil
}

// differs reports whether a value was given, and is not the fixed one.
func differs[T comparable](given, fixed T) bool { return cmp.Or(given, fixed) != fixed }

// templateSettings leaves out of a sandbox's settings what is only about its own life.
func templateSettings(sandbox *coppicev1.SandboxSettings) *coppicev1.SandboxSettings {
	s := proto.CloneOf(sandbox)
	s.Idle, s.SessionLimit, s.AtLimit, s.Labels, s.PublicPorts = nil, nil, "", nil, false
	return s
}
