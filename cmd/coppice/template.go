package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// templateArg is checked by the server.
var templateArg = arg{check: checkPath}

func (a *app) template() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "template",
		Short: "Keep guests that have booted, from which sandboxes are forked",
		Example: `  coppice template create python --from oci://registry.example.com/python:3.13 --runtime qemu \
    --kernel bin/guest/vmlinuz --initrd bin/guest/initrd
  coppice sandbox create box --template python`,
	}, a.templateCreate(), a.templateList(), a.templateRemove())
}

// templateSource says what a new template is made from.
type templateSource struct {
	image, sandbox string
	diskSize       size
	guest          guestFlags
}

func (a *app) templateCreate() *cobra.Command {
	var source templateSource
	cmd := &cobra.Command{
		Use:   "create NAME",
		Short: "Boot an image, or save a sandbox, as a template",
		Long: `Boots an image, and stores it with its memory. --from takes anything that 'coppice create --from' does,
or the REF of a block disk that holds ext4. A container image's variables, user and working directory
become the defaults of commands. Its entry point is not run.

--from-sandbox saves a sandbox with its processes and its egress rules, and without its secrets.`,
		Example: `  coppice template create base --from bin/guest/base.tar --runtime qemu \
    --kernel bin/guest/vmlinuz --initrd bin/guest/initrd --memory 512MiB --allow pypi
  coppice template create warm --from-sandbox box`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if (source.image == "") == (source.sandbox == "") {
				return usagef("give either --from or --from-sandbox")
			}
			if source.sandbox != "" && changedBesides(cmd, "from-sandbox") {
				return usagef("--from-sandbox saves a sandbox as it is, so it takes no flag that describes the guest")
			}
			made, err := a.createTemplate(cmd.Context(), args[0], &source)
			if err != nil {
				return err
			}
			return a.print(result.TemplateOf(made), func(p page) { p.linef("Created the template %s.", args[0]) })
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&source.image, "from", "", "the `IMAGE` or the REF to boot")
	flags.StringVar(&source.sandbox, "from-sandbox", "", "the `name` of a running or paused sandbox to save")
	flags.Var(&source.diskSize, "size", "the size of the root disk that is made from an image")
	source.guest.addTo(flags)
	return a.takes(cmd, templateArg)
}

// changedBesides reports whether any of a command's own flags but one was given.
func changedBesides(cmd *cobra.Command, name string) (changed bool) {
	cmd.LocalNonPersistentFlags().VisitAll(func(f *pflag.Flag) { changed = changed || f.Changed && f.Name != name })
	return changed
}

func (a *app) createTemplate(ctx context.Context, name string, source *templateSource) (*coppicev1.Template, error) {
	// This spares an import that could only fail at its end.
	_, err := a.client.GetTemplate(ctx, &coppicev1.GetTemplateRequest{Name: name})
	if err == nil {
		return nil, connect.NewError(connect.CodeAlreadyExists, fmt.Errorf("the template %q already exists", name))
	}
	if connect.CodeOf(err) == connect.CodeInvalidArgument {
		return nil, err
	}
	if source.sandbox == "" {
		if source.sandbox, err = a.bootImage(ctx, source); err != nil {
			return nil, err
		}
		defer a.discardSandbox(ctx, source.sandbox)
		if err := a.warmUp(ctx, source.sandbox); err != nil {
			return nil, err
		}
	}
	made, err := a.client.CreateTemplate(ctx, &coppicev1.CreateTemplateRequest{Name: name, Sandbox: source.sandbox})
	return made.GetTemplate(), err
}

// bootImage returns the name of a new sandbox. If this process is killed, the server removes that after a while.
func (a *app) bootImage(ctx context.Context, source *templateSource) (string, error) {
	root, settings := source.image, &source.guest.settings
	if !isRef(source.image) {
		root = "importing-" + strings.ToLower(rand.Text())
		config, err := a.importRoot(ctx, root, source.image, int64(source.diskSize))
		if err != nil {
			return "", err
		}
		defer a.discardDisk(ctx, root)
		settings.Env = slices.Concat(config.Env, settings.GetEnv())
		settings.User, settings.Dir = cmp.Or(settings.GetUser(), config.User), cmp.Or(settings.GetDir(), config.Dir)
	} else if source.diskSize != 0 {
		return "", usagef("--size is for an image, and %s is a disk", source.image)
	}
	settings.SessionLimit, settings.AtLimit = durationpb.New(10*time.Minute), "remove"
	made, err := a.boot(ctx, &source.guest, &coppicev1.CreateSandboxRequest{Source: root})
	return made.GetName(), err
}

// warmUp leaves a sandbox paused. It resumes it once to start a shell, so that a fork knows which pages to fetch first.
func (a *app) warmUp(ctx context.Context, name string) error {
	pause := &coppicev1.PauseSandboxRequest{Name: name}
	if _, err := a.client.PauseSandbox(ctx, pause); err != nil {
		return err
	}
	// The image need have no shell.
	shell := &coppicev1.ExecRequest{Name: name, Command: []string{"sh", "-c", "bash -c :"}}
	if _, err := a.client.RunInSandbox(ctx, shell, nil, io.Discard, io.Discard); err != nil {
		return err
	}
	_, err := a.client.PauseSandbox(ctx, pause)
	return err
}

// isRef reports whether text names a disk or a checkpoint, and no file.
func isRef(text string) bool {
	_, refErr := engine.ParseRef(text)
	_, statErr := os.Stat(text)
	return refErr == nil && errors.Is(statErr, os.ErrNotExist)
}

// discardSandbox removes, for good, a sandbox that this command made for its own use.
func (a *app) discardSandbox(ctx context.Context, name string) {
	ctx = context.WithoutCancel(ctx)
	_, err := a.client.RemoveSandbox(ctx, &coppicev1.RemoveSandboxRequest{Name: name})
	if err == nil {
		_, err = a.client.Purge(ctx, &coppicev1.PurgeRequest{Ref: name})
	}
	if err := ignoreNotFound(err); err != nil {
		warn(fmt.Errorf("removing the temporary sandbox %s: %w", name, err))
	}
}

func (a *app) discardDisk(ctx context.Context, name string) {
	_, err := a.client.Remove(context.WithoutCancel(ctx),
		&coppicev1.RemoveRequest{Ref: name, Purge: true, NoWait: true})
	if err != nil {
		warn(fmt.Errorf("removing the temporary disk %s: %w", name, err))
	}
}

func ignoreNotFound(err error) error {
	if connect.CodeOf(err) == connect.CodeNotFound {
		return nil
	}
	return err
}

func (a *app) templateList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List templates", Example: "  coppice template ls --json",
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.client.ListTemplates(cmd.Context(), &coppicev1.ListTemplatesRequest{})
			if err != nil {
				return err
			}
			list := result.List(response.GetTemplates(), result.TemplateOf)
			return a.print(map[string]any{"templates": list}, func(p page) {
				p.row("NAME", "RUNTIME", "CPUS", "MEMORY", "USER", "CREATED")
				for _, t := range list {
					p.row(t.Name, t.Runtime, t.CPUs, bytesText(t.Memory), orDash(t.User),
						t.Created.Local().Format(time.DateTime))
				}
			})
		},
	})
}

func (a *app) templateRemove() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:     "rm NAME",
		Short:   "Delete a template, and leave the sandboxes that were made from it",
		Example: "  coppice template rm python",
		RunE: func(cmd *cobra.Command, args []string) error {
			_, err := a.client.RemoveTemplate(cmd.Context(), &coppicev1.RemoveTemplateRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(map[string]any{"removed": args}, func(p page) { p.linef("Removed %s.", args[0]) })
		},
	}, templateArg)
}
