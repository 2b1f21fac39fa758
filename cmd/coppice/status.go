package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func (a *app) status() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "status [DISK]",
		Short: "Describe the server, or say what survived on one disk",
		Long: `Describes the server. For a disk it also gives the resume report: how the last session ended, which
writes survived, which files were open for writing, any try that was interrupted, and what has changed
since the last good checkpoint. A mount shows the same JSON as .coppice/status.json.`,
		Example: "  coppice status\n  coppice status work --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				return a.diskStatus(cmd.Context(), args[0])
			}
			response, err := a.client.GetStatus(cmd.Context(), &coppicev1.GetStatusRequest{})
			if err != nil {
				return err
			}
			server := statusOf(response)
			return a.print(server, func(p page) {
				if !server.Admin {
					server.printForTenant(p)
					return
				}
				p.row("Server", fmt.Sprintf("pid %d, version %s", server.PID, server.Version))
				p.row("Data", server.DataDir)
				if server.ControlAddress+server.NBDAddress+server.S3Address+server.E2BAddress != "" {
					p.row("Listens", "control "+orDash(server.ControlAddress)+", NBD "+orDash(server.NBDAddress)+
						", S3 "+orDash(server.S3Address)+", E2B "+orDash(server.E2BAddress))
				}
				p.row("Holds", count(server.Disks, "disk")+", "+count(server.Checkpoints, "checkpoint"))
				server.printStorage(p)
				server.printQuota(p)
				printStandingCopyTotals(p, server.StandingCopies)
				for _, m := range server.Mounts {
					p.row("Mount", m.summary())
				}
				server.printTrouble(p)
			})
		},
	}, diskArg)
}

func (s serverStatus) printForTenant(p page) {
	p.row("Server", "version "+s.Version)
	p.row("Tenant", s.Tenant)
	p.row("Holds", count(s.Disks, "disk")+", "+count(s.Checkpoints, "checkpoint")+", "+bytesText(s.LogicalBytes))
	s.printQuota(p)
	printStandingCopyTotals(p, s.StandingCopies)
	s.printTrouble(p)
}

func (s serverStatus) printTrouble(p page) {
	if s.Warning != "" {
		p.row("WARNING", s.Warning)
	}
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
	p.row("Flushed",
		flushSummary(s.HostOnly, s.LocalBytes == 0 && (s.Flushed != nil || s.Fault == ""), s.Flushed, s.Fault))
	p.row("Space", fmt.Sprintf("%s logical, %s, %s stored", bytesText(s.LogicalBytes), live, bytesText(s.StoredBytes)))
	p.row("To clean",
		fmt.Sprintf("%s dead in packs, %s waiting to be deleted", bytesText(s.DeadBytes), bytesText(s.GarbageBytes)))
	p.row("Host", fmt.Sprintf("%s only local (limit %s), %s cached (limit %s), %s free", bytesText(s.LocalBytes),
		bytesText(s.JournalLimit), bytesText(s.CacheBytes), bytesText(s.CacheLimit), bytesText(s.HostFreeBytes)))
}

// noBucket is shown wherever "in the bucket" would promise too much.
const noBucket = "the server has no --bucket, so everything is on its host alone"

// hostOnly reports whether the server has no bucket off its host. It is false if the server does not answer.
func (a *app) hostOnly(ctx context.Context) bool {
	status, _ := a.client.GetStatus(ctx, &coppicev1.GetStatusRequest{})
	return status.GetHostOnly()
}

func flushSummary(hostOnly, inBucket bool, flushed *time.Time, fault string) string {
	switch {
	case hostOnly:
		return noBucket
	case inBucket:
		return "everything is in the bucket"
	case flushed == nil && fault != "":
		return "not everything is in the bucket"
	case flushed == nil:
		return "nothing yet; all writes are only local"
	}
	return "up to " + flushed.Local().Format(time.DateTime) + "; later writes are only local"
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
