package main

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// guestFlags are the flags that describe a new sandbox or template.
type guestFlags struct {
	settings       coppicev1.SandboxSettings
	memory         size
	kernel, initrd string
	allow          []string
	workspaces     workspaceFlag
}

// workspaceFlag collects values of the form REF:PATH[:ro].
type workspaceFlag []*coppicev1.Workspace

func (*workspaceFlag) String() string { return "" }
func (*workspaceFlag) Type() string   { return "REF:PATH[:ro]" }

func (f *workspaceFlag) Set(value string) error {
	value, readOnly := strings.CutSuffix(value, ":ro")
	ref, path, _ := strings.Cut(value, ":")
	if !strings.HasPrefix(path, "/") || strings.Contains(path, ":") {
		return errors.New("a workspace is REF:PATH or REF:PATH:ro, with an absolute path that has no colon")
	}
	if _, err := engine.ParseRef(ref); err != nil {
		return err
	}
	*f = append(*f, &coppicev1.Workspace{Ref: ref, Path: path, ReadOnly: readOnly})
	return nil
}

func (g *guestFlags) addTo(flags *pflag.FlagSet) {
	s := &g.settings
	flags.StringVar(&s.Runtime, "runtime", "",
		"the `name` of the virtual machine monitor: firecracker, or qemu, which needs no KVM (default the server's)")
	flags.StringVar(&g.kernel, "kernel", "",
		"the kernel's `file`; Firecracker takes only an ELF vmlinux (default the server's, with its initrd)")
	flags.StringVar(&g.initrd, "initrd", "",
		"the initrd's `file`; without one, the root disk must have /sbin/coppice-guest")
	flags.Int32Var(&s.Cpus, "cpus", 0, "give it `N` CPUs (default 1)")
	flags.Var(&g.memory, "memory", "its memory (default 256 MiB)")
	flags.StringArrayVarP(&s.Env, "env", "e", nil, "set a variable for every command, as `NAME=VALUE`; may be repeated")
	flags.StringVarP(&s.User, "user", "u", "", "run commands as this `user` by default")
	flags.StringVar(&s.Dir, "dir", "", "run commands in this `directory` by default")
	flags.StringArrayVar(&g.allow, "allow", nil, "let it reach a `host` or a preset, as with egress; may be repeated")
	flags.Var(&g.workspaces, "workspace", "mount a files disk in the guest, where a fork has a branch; may be repeated")
	flags.StringVar(&s.BootArgs, "boot-args", "", "add these `words` to the kernel's command line")
	flags.StringArrayVar(&s.Devices, "device", nil,
		"as an administrator, give QEMU a -device of this `value`; may be repeated")
}

// boot adds the flags to a request, and creates the sandbox.
func (a *app) boot(
	ctx context.Context, g *guestFlags, request *coppicev1.CreateSandboxRequest,
) (*coppicev1.Sandbox, error) {
	g.settings.Memory = int64(g.memory)
	request.Settings, request.Allow, request.Workspaces = &g.settings, g.allow, g.workspaces
	var files [2]io.Reader
	for i, path := range []string{g.kernel, g.initrd} {
		if path == "" {
			continue
		}
		f, err := openFile(path)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		files[i] = f
	}
	defer spin("Starting")()
	return a.client.BootSandbox(ctx, request, files[0], files[1])
}

func (a *app) sandboxCreate() *cobra.Command {
	request := &coppicev1.CreateSandboxRequest{}
	var guest guestFlags
	var idle, limit duration
	var labels []string
	cmd := &cobra.Command{
		Use:   "create [NAME]",
		Short: "Fork a template, or branch a block disk and boot it",
		Long: `Makes a sandbox, and returns once exec works. With --template it is a fork of a guest that has already
booted. With --from it boots a branch of a block disk that holds ext4. The kernel and the initrd are
stored with the sandbox, so it needs neither file again. 'make guest' builds them.

With no NAME, the sandbox is named after its random id.`,
		Example: `  coppice sandbox create box --template python --workspace project:/work --allow pypi --idle 10m
  coppice sandbox create box --from base@v1 --runtime firecracker --kernel bin/guest/vmlinux \
    --initrd bin/guest/initrd`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkSandboxSource(request, &guest); err != nil {
				return err
			}
			if len(args) > 0 {
				request.Name = args[0]
			}
			s := &guest.settings
			s.Idle, s.SessionLimit = durationpb.New(idle.Duration), durationpb.New(limit.Duration)
			s.Labels = map[string]string{}
			for _, label := range labels {
				key, value, ok := strings.Cut(label, "=")
				if !ok || key == "" {
					return usagef("--label takes KEY=VALUE, not %q", label)
				}
				s.Labels[key] = value
			}
			made, err := a.boot(cmd.Context(), &guest, request)
			if err != nil {
				return err
			}
			return a.printSandbox(made)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&request.Template, "template", "", "the `name` of the template to fork")
	flags.StringVar(&request.Source, "from", "", "the `REF` of the root disk to branch")
	flags.BoolVar(&request.Image, "image", false,
		"--from names a shared image, rather than one of the tenant's own disks")
	guest.addTo(flags)
	flags.Var(&idle, "idle", "pause it after this long with no call in progress and no egress")
	flags.Var(&limit, "session-limit", "end its session this long after each start")
	flags.StringVar(&guest.settings.AtLimit, "at-limit", "",
		"the `action` at its session limit: pause, stop or remove (default pause)")
	flags.StringArrayVar(&labels, "label", nil, "label it with `KEY=VALUE`; may be repeated")
	flags.BoolVar(&guest.settings.PublicPorts, "public-ports", false,
		"let anyone who knows its id reach its ports through the server's --e2b address")
	return a.takes(cmd, newNameArg)
}

func checkSandboxSource(request *coppicev1.CreateSandboxRequest, guest *guestFlags) error {
	switch {
	case (request.GetTemplate() == "") == (request.GetSource() == ""):
		return usagef("give either --template or --from")
	case request.GetTemplate() == "":
		if _, err := engine.ParseRef(request.GetSource()); err != nil {
			return usagef("--from: %w", err)
		}
	case guest.kernel != "" || guest.initrd != "":
		return usagef("a template has its own kernel and initrd")
	}
	return nil
}
