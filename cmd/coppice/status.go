package main

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func (a *app) status() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:     "status [DISK]",
		Short:   "Describe the server, or one disk",
		Example: "  coppice status\n  coppice status work --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			response, err := a.client().GetStatus(cmd.Context(), &coppicev1.GetStatusRequest{})
			if err != nil {
				return err
			}
			server := statusOf(response)
			if len(args) > 0 {
				return a.diskStatus(cmd.Context(), args[0], server)
			}
			return a.print(server, func(p page) {
				p.row("Server", fmt.Sprintf("pid %d, version %s", server.PID, server.Version))
				p.row("Data", server.DataDir)
				p.row("Holds", count(server.Disks, "disk")+", "+count(server.Checkpoints, "checkpoint"))
				p.row("Space", fmt.Sprintf("%s stored (%s live and %s dead at the last commit), %s free on the host",
					bytesText(server.JournalBytes), bytesText(server.LiveBytes), bytesText(server.DeadBytes), bytesText(server.HostFreeBytes)))
				for _, m := range server.Mounts {
					p.row("Mount", m.summary())
				}
				server.printFault(p)
			})
		},
	}, diskArg)
}

func (s serverStatus) printFault(p page) {
	if s.Fault != "" {
		p.row("FAULT", s.Fault)
	}
}

func (a *app) diskStatus(ctx context.Context, name string, server serverStatus) error {
	response, err := a.client().GetDisk(ctx, &coppicev1.GetDiskRequest{Name: name})
	if err != nil {
		return err
	}
	d := struct {
		disk
		NBD   string `json:"nbd"`
		Fault string `json:"fault"`
	}{disk: diskOf(response.GetDisk()), Fault: server.Fault}
	if d.Kind == string(engine.KindBlock) {
		escape := strings.NewReplacer("%2F", "/", "+", "%20")
		d.NBD = "nbd+unix:///" + name + "?socket=" + escape.Replace(url.QueryEscape(server.NBDSocket))
	}
	return a.print(d, func(p page) {
		p.row("Disk", d.Name+", a "+d.summary())
		p.row("Created", d.Created.Local().Format(time.DateTime))
		p.row("Used", bytesText(d.Used))
		p.row("Origin", orDash(d.Origin))
		p.row("Checkpoints", d.Checkpoints)
		p.row("Last good", orDash(d.LastGood))
		if d.NBD != "" {
			p.row("NBD", d.NBD)
		}
		for _, holder := range d.Holders {
			p.row("In use by", holder)
		}
		server.printFault(p)
	})
}

func (a *app) check() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "check",
		Short: "Verify everything stored",
		Long: `Reads and verifies every live byte, recounts every reference, and audits each disk's file system,
while the server goes on. It names what any damage hit, and then exits 1.`,
		Example: "  coppice check",
		RunE: func(cmd *cobra.Command, _ []string) error {
			r, err := a.runCheck(cmd.Context())
			if err != nil {
				return err
			}
			err = a.print(r, func(p page) {
				for _, d := range r.Damage {
					p.row(d.summary())
				}
				if r.OK {
					p.linef("No damage in %s and %s (%s read).",
						count(r.Disks, "disk"), count(r.Checkpoints, "checkpoint"), bytesText(r.Bytes))
				}
			})
			if err == nil && !r.OK {
				return errors.New("the store is damaged; replace or delete what is named, or roll back to a checkpoint that is not")
			}
			return err
		},
	})
}

func (a *app) runCheck(ctx context.Context) (report, error) {
	stream, err := a.client().Check(ctx, &coppicev1.CheckRequest{})
	if err != nil {
		return report{}, err
	}
	defer func() { _ = stream.Close() }()
	bar := progress("checking", -1)
	defer bar.Close()
	for stream.Receive() {
		if found := stream.Msg().GetReport(); found != nil {
			return reportOf(found), nil
		}
		bar.ChangeMax64(stream.Msg().GetProgress().GetTotal())
		_ = bar.Set64(stream.Msg().GetProgress().GetDone())
	}
	return report{}, stream.Err()
}

func (d damage) summary() string {
	where := d.Ref
	if where == "" {
		where = "the store"
	}
	if d.Path != "" {
		where += ", " + d.Path
	}
	if d.Length > 0 {
		where += fmt.Sprintf(", %d bytes at offset %d", d.Length, d.Offset)
	}
	return where + ": " + d.Problem
}
