package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

const toTokenVariable = "COPPICE_TO_TOKEN"

type pushFlags struct {
	to, as, tenant    string
	caFile, tokenFile string
	every             duration
	force, list, stop bool
}

func (a *app) push() *cobra.Command {
	var f pushFlags
	cmd := &cobra.Command{
		Use:   "push [REF]",
		Short: "Copy a disk or a checkpoint to another server, once or at an interval",
		Long: `Copies a checkpoint, or a disk with its history, to the server at --to. The variable COPPICE_TO_TOKEN
holds a token of that server's. This server connects to it, and sends only what it lacks. The copy appears
whole or not at all, and a push that was cut off resumes where it stopped.

With --every, the server goes on pushing the disk, through restarts too. --list shows those standing
copies and their lag, and --stop ends them.`,
		Example: `  export COPPICE_TO_TOKEN=coppice_...
  coppice push work --to https://backup.example.com:7070
  coppice push debian@12 --to https://eu.example.com:7070 --as base
  coppice push work --to https://backup.example.com:7070 --every 5m
  coppice push --list
  coppice push work --stop`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkPushFlags(cmd, f, args); err != nil {
				return err
			}
			switch {
			case f.list:
				return a.listStandingCopies(cmd.Context(), optionalArg(args, 0))
			case f.stop:
				return a.stopStandingCopies(cmd.Context(), args[0], f)
			}
			return a.runPush(cmd.Context(), args[0], f)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.to, "to", "", "the receiver's `URL`, with commas between the nodes of a cluster")
	flags.StringVar(&f.as, "as", "", "give the disk this `name` at the receiver")
	flags.StringVar(&f.tenant, "to-tenant", "", "as the receiver's administrator, push to the tenant of this `name`")
	flags.StringVar(&f.caFile, "to-ca", "", "check the receiver with the PEM certificates in this `file`")
	flags.StringVar(&f.tokenFile, "to-token-file", "",
		"as an administrator, have the server read the token from this `file` on its own host, and --to-ca too")
	flags.BoolVar(&f.force, "force", false, "replace a copy that was changed there; a checkpoint there saves it first")
	flags.Var(&f.every, "every", "go on pushing the disk at this interval")
	flags.BoolVar(&f.list, "list", false, "list the standing copies of one disk, or of all")
	flags.BoolVar(&f.stop, "stop", false,
		"stop the disk's standing copies, or those that --to, --to-tenant and --as match")
	return a.takes(cmd, refArg)
}

func checkPushFlags(cmd *cobra.Command, f pushFlags, args []string) error {
	flags := cmd.Flags()
	for _, name := range []string{"to", "as", "to-tenant", "to-ca", "to-token-file"} {
		if flag := flags.Lookup(name); flag.Changed && strings.TrimSpace(flag.Value.String()) == "" {
			return usagef("--%s is empty", name)
		}
	}
	switch {
	case len(args) == 0 && !f.list:
		return usagef("REF is missing: the command is 'coppice push REF --to URL'")
	case !f.list && !f.stop && f.to == "":
		return usagef("--to is missing: give the receiver's URL, such as https://host:7070")
	case !f.list && !f.stop:
		return nil
	}
	if len(args) > 0 {
		if err := checkDisk(args[0]); err != nil {
			return usageError{err}
		}
	}
	unused := []string{"every", "force", "to-ca", "to-token-file"}
	if f.list {
		unused = append(unused, "stop", "to", "to-tenant", "as")
	}
	for _, name := range unused {
		if flags.Changed(name) {
			return usagef("--%s does not go with --%s", name, either(f.list, "list", "stop"))
		}
	}
	return nil
}

func (a *app) receiver(f pushFlags) (to *coppicev1.Receiver, err error) {
	to = &coppicev1.Receiver{Url: f.to, Tenant: f.tenant, Insecure: a.target.Insecure}
	if f.tokenFile != "" {
		if to.TokenFile, err = a.pathOnServer(f.tokenFile); err == nil && f.caFile != "" {
			to.CaFile, err = a.pathOnServer(f.caFile)
		}
		return to, err
	}
	if to.Token = strings.TrimSpace(os.Getenv(toTokenVariable)); to.GetToken() == "" {
		return nil, usagef("%s is not set; make a token on the receiver with 'coppice token create'", toTokenVariable)
	}
	if f.caFile != "" {
		to.Ca, err = readFile(f.caFile)
		if err == nil && len(to.GetCa()) == 0 {
			err = fmt.Errorf("%s holds no PEM certificate", f.caFile)
		}
	}
	return to, err
}

func (a *app) pathOnServer(path string) (string, error) {
	if a.target.Server != "" && !filepath.IsAbs(path) {
		return "", usagef("%q must be an absolute path on the server's host", path)
	}
	return absolute(path)
}

func (a *app) runPush(ctx context.Context, ref string, f pushFlags) error {
	to, err := a.receiver(f)
	if err != nil {
		return err
	}
	request := &coppicev1.PushRequest{Ref: ref, To: to, Name: f.as, Force: f.force}
	if f.every.given {
		request.Every = durationpb.New(f.every.Duration)
	}
	bar := progress("connecting", -1)
	response, err := a.client.PushTo(ctx, request, func(p *coppicev1.PushProgress) {
		bar.Describe(pushActivity(p))
		_ = bar.Set64(p.GetSentBytes())
	})
	_ = bar.Close()
	if err != nil {
		return advise(err, connect.CodeOutOfRange, "see --as and --force")
	}
	pushed := result.PushedOf(response)
	return a.print(pushed, func(p page) {
		p.linef("Pushed %s to %s as %s: sent %s, in %s.", pushed.Checkpoint, f.to, pushed.Name,
			bytesText(pushed.SentBytes), count(pushed.SentCheckpoints, "checkpoint"))
		if pushed.LeftOut > 0 {
			p.linef("Left out %s that the receiver has had and removed.", count(pushed.LeftOut, "older checkpoint"))
		}
		if f.every.given {
			p.linef("It will be pushed every %v. 'coppice push %s --stop' ends that.", &f.every, ref)
		}
	})
}

func pushActivity(p *coppicev1.PushProgress) string {
	switch total := p.GetTotalCheckpoints(); {
	case p.GetInterruption() != "":
		return "reconnecting"
	case total > 1:
		return fmt.Sprintf("pushing checkpoint %d of %d", min(p.GetSentCheckpoints()+1, total), total)
	}
	return "pushing"
}
