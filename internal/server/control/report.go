package control

import (
	"cmp"
	"context"
	"net/url"
	"strings"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/project"
)

// DiskStatus returns the response to GetDisk for a caller in the server's own process. Socket is the path of the NBD
// socket.
func DiskStatus(
	ctx context.Context, a *engine.Access, r *coppicev1.GetDiskRequest, socket string,
) (*coppicev1.GetDiskResponse, error) {
	name := r.GetName()
	report, err := a.ResumeReport(ctx, name) // This comes first, since it may wait for a rollback.
	if err != nil {
		return nil, err
	}
	disk, err := a.Disk(ctx, name)
	if err != nil {
		return nil, err
	}
	copies, err := a.StandingCopies(ctx, name)
	if err != nil {
		return nil, err
	}
	status := &coppicev1.GetDiskResponse{
		Disk: diskMessage(disk), Report: reportMessage(report), StandingCopies: messages(copies, standingCopyMessage),
	}
	if r.GetInstalls() && disk.Kind == engine.KindFiles && disk.Link == nil { // A link would list its bucket.
		status.Report.UnfinishedInstalls = unfinishedInstalls(ctx, a, name)
	}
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
	return DiskStatus(ctx, caller(ctx), r, s.node.NBDSocket())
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
	m.SinceGood = tallyMessage(r.SinceGood)
	return m
}

func tallyMessage(t *engine.Tally) *coppicev1.Tally {
	if t == nil {
		return nil
	}
	return &coppicev1.Tally{
		Added: t.Added, Removed: t.Removed, Modified: t.Modified, Renamed: t.Renamed,
		Bytes: t.Bytes, Partial: t.Partial,
	}
}

// installsTimeout is how long a status spends on looking for unfinished installs.
const installsTimeout = time.Second

// unfinishedInstalls searches in another goroutine, so that it can give up even on a read that is waiting for a bucket.
// The rest of a status matters more, so a failure only leaves the list empty.
func unfinishedInstalls(ctx context.Context, a *engine.Access, disk string) []*coppicev1.UnfinishedInstall {
	ctx, cancel := context.WithTimeout(ctx, installsTimeout)
	defer cancel()
	found := make(chan []project.Unfinished, 1)
	go func() {
		defer close(found)
		files, err := openFrozen(ctx, a, engine.Ref{Disk: disk})
		if err != nil {
			return
		}
		defer files.Close()
		tree := advice.NewTree(filesSource{ctx, files})
		if unfinished := project.UnfinishedInstalls(tree.Root()); tree.Err() == nil {
			found <- unfinished
		}
	}()
	select {
	case <-ctx.Done():
		return nil
	case unfinished := <-found:
		return messages(unfinished, func(u project.Unfinished) *coppicev1.UnfinishedInstall {
			return &coppicev1.UnfinishedInstall{Manager: u.Manager, Dir: []byte(u.Dir), Sign: validText(u.Sign)}
		})
	}
}
