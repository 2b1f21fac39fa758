package control

import (
	"cmp"
	"context"
	"net/url"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

// DiskStatus returns the response to GetDisk for a caller in the server's own process. Socket is the path of the NBD
// socket.
func DiskStatus(ctx context.Context, a *engine.Access, name, socket string) (*coppicev1.GetDiskResponse, error) {
	report, err := a.ResumeReport(ctx, name) // This comes first, since it may wait for a rollback.
	if err != nil {
		return nil, err
	}
	disk, err := a.Disk(ctx, name)
	if err != nil {
		return nil, err
	}
	status := &coppicev1.GetDiskResponse{Disk: diskMessage(disk), Report: reportMessage(report)}
	if a.HasBucket() {
		status.Flushed = optionalTime(report.Flushed)
	}
	status.Fault = cmp.Or(status.GetDisk().GetLink().GetFault(), faultText(report.Fault))
	if disk.Kind == engine.KindBlock && a.Admin() {
		if a.Tenant() != engine.DefaultTenant {
			name = a.Tenant() + "/" + name
		}
		status.Nbd = "nbd+unix:///" + name + "?socket=" +
			strings.NewReplacer("%2F", "/", "+", "%20").Replace(url.QueryEscape(socket))
	}
	return status, nil
}

func (s diskService) GetDisk(ctx context.Context, r *coppicev1.GetDiskRequest) (*coppicev1.GetDiskResponse, error) {
	return DiskStatus(ctx, caller(ctx), r.GetName(), s.node.NBDSocket())
}

func reportMessage(r engine.ResumeReport) *coppicev1.Report {
	s := r.LastSession
	m := &coppicev1.Report{RunningTry: tryMessage(r.RunningTry),
		LastTry: tryMessage(r.LastTry),
		LastSession: &coppicev1.LastSession{
			Ended:                string(s.Ended),
			Holder:               s.Holder,
			BeganAt:              optionalTime(s.BeganAt),
			EndedAt:              optionalTime(s.EndedAt),
			SurvivedUntil:        optionalTime(s.SurvivedUntil),
			LaterWritesMayBeLost: s.LaterWritesMayBeLost,
			OpenForWrite:         messages(s.OpenForWrite, func(path string) []byte { return []byte(path) }),
			MoreOpenForWrite:     s.MoreOpenForWrite,
			InterruptedTry:       tryMessage(s.InterruptedTry),
		}}
	if t := r.SinceGood; t != nil {
		m.SinceGood = &coppicev1.Tally{
			Added:    t.Added,
			Removed:  t.Removed,
			Modified: t.Modified,
			Renamed:  t.Renamed,
			Bytes:    t.Bytes,
			Partial:  t.Partial,
		}
	}
	return m
}
