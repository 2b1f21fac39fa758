package main

import (
	"cmp"
	"context"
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
			response, err := a.client.GetStatus(cmd.Context(), &coppicev1.GetStatusRequest{})
			if err != nil {
				return err
			}
			server := statusOf(response)
			if len(args) > 0 {
				return a.diskStatus(cmd.Context(), args[0], server)
			}
			return a.print(server, func(p page) {
				if !server.Admin {
					server.printForTenant(p)
					return
				}
				p.row("Server", fmt.Sprintf("pid %d, version %s", server.PID, server.Version))
				p.row("Data", server.DataDir)
				if server.ControlAddress+server.NBDAddress+server.S3Address != "" {
					p.row("Listens", "control "+orDash(server.ControlAddress)+", NBD "+orDash(server.NBDAddress)+", S3 "+orDash(server.S3Address))
				}
				p.row("Holds", count(server.Disks, "disk")+", "+count(server.Checkpoints, "checkpoint"))
				server.printStorage(p)
				server.printQuota(p)
				for _, m := range server.Mounts {
					p.row("Mount", m.summary())
				}
				printFault(p, server.Fault)
			})
		},
	}, diskArg)
}

func (s serverStatus) printForTenant(p page) {
	p.row("Server", "version "+s.Version)
	p.row("Tenant", s.Tenant)
	p.row("Holds", count(s.Disks, "disk")+", "+count(s.Checkpoints, "checkpoint")+", "+bytesText(s.LogicalBytes))
	s.printQuota(p)
	printFault(p, s.Fault)
}

func (s serverStatus) printStorage(p page) {
	bucket, live := s.Bucket, bytesText(s.LiveBytes)+" live"
	if s.Encrypted {
		bucket += ", encrypted"
	}
	if s.ReadOnly {
		bucket += ", read-only"
	}
	if s.Counting {
		live = "live bytes still being counted"
	}
	p.row("Bucket", bucket)
	p.row("Flushed", s.flushSummary(s.LocalBytes == 0 && (s.Flushed != nil || s.Fault == "")))
	p.row("Space", fmt.Sprintf("%s logical, %s, %s stored", bytesText(s.LogicalBytes), live, bytesText(s.StoredBytes)))
	p.row("To clean", fmt.Sprintf("%s dead in packs, %s waiting to be deleted", bytesText(s.DeadBytes), bytesText(s.GarbageBytes)))
	p.row("Host", fmt.Sprintf("%s only local (limit %s), %s cached (limit %s), %s free", bytesText(s.LocalBytes),
		bytesText(s.JournalLimit), bytesText(s.CacheBytes), bytesText(s.CacheLimit), bytesText(s.HostFreeBytes)))
}

func (s serverStatus) flushSummary(inBucket bool) string {
	switch {
	case inBucket:
		return "everything is in the bucket"
	case s.Flushed == nil && s.Fault != "":
		return "not everything is in the bucket"
	case s.Flushed == nil:
		return "nothing yet; all writes are only local"
	}
	return "up to " + s.Flushed.Local().Format(time.DateTime) + "; later writes are only local"
}

func (s serverStatus) printQuota(p page) {
	if s.Quota > 0 {
		p.row("Quota", bytesText(s.Used)+" used of "+bytesText(s.Quota))
	}
}

func printFault(p page, fault string) {
	if fault != "" {
		p.row("FAULT", fault)
	}
}

func (a *app) diskStatus(ctx context.Context, name string, server serverStatus) error {
	response, err := a.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: name})
	if err != nil {
		return err
	}
	d := struct {
		disk
		Sessions []session   `json:"sessions"`
		Link     *linkStatus `json:"link"`
		NBD      string      `json:"nbd"`
		Fault    string      `json:"fault"`
	}{disk: diskOf(response.GetDisk()), Sessions: sessionsOf(response.GetDisk()), Link: linkStatusOf(response.GetDisk().GetLink())}
	d.Fault = cmp.Or(response.GetDisk().GetLink().GetFault(), server.Fault)
	if d.Kind == string(engine.KindBlock) && server.Admin {
		escape := strings.NewReplacer("%2F", "/", "+", "%20")
		d.NBD = "nbd+unix:///" + inTenant(server.Tenant, name) + "?socket=" + escape.Replace(url.QueryEscape(server.NBDSocket))
	}
	return a.print(d, func(p page) {
		p.row("Disk", d.Name+", a "+d.summary())
		p.row("Created", d.Created.Local().Format(time.DateTime))
		p.row("Used", bytesText(d.Used))
		p.row("Flushed", server.flushSummary(d.InBucket))
		p.row("Origin", orDash(d.Origin))
		p.row("Checkpoints", d.Checkpoints)
		p.row("Last good", orDash(d.LastGood))
		if d.NBD != "" {
			p.row("NBD", d.NBD)
		}
		if d.Link != nil {
			d.Link.print(p)
		}
		for _, s := range d.Sessions {
			s.print(p)
		}
		printFault(p, d.Fault)
	})
}
