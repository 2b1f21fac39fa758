package main

import (
	"context"
	"fmt"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) diskStatus(ctx context.Context, name string) error {
	response, err := a.client.GetDisk(ctx, &coppicev1.GetDiskRequest{Name: name, Installs: true})
	if err != nil {
		return err
	}
	d := result.DiskStatusOf(response)
	return a.print(d, func(p page) {
		p.row("Disk", d.Name+", a "+diskSummary(d.Disk))
		p.row("Created", d.Created.Local().Format(time.DateTime))
		p.row("Used", bytesText(d.Used))
		flushed := flushSummary(a.hostOnly(ctx), d.InBucket, result.OptionalTime(response.GetFlushed()), d.Fault)
		if d.Link != nil && d.Link.Pending > 0 {
			flushed += " (the linked bucket is behind: see below)"
		}
		p.row("Flushed", flushed)
		p.row("Origin", orDash(d.Origin))
		p.row("Checkpoints", d.Checkpoints)
		printHousekeeping(p, d.Disk)
		printReport(p, d)
		if d.NBD != "" {
			p.row("NBD", d.NBD)
		}
		if d.Link != nil {
			printLink(p, d.Link)
		}
		for _, c := range d.StandingCopies {
			printStandingCopy(p, c)
		}
		for _, s := range d.Sessions {
			printSession(p, s)
		}
		printFault(p, d.Fault)
	})
}

func printHousekeeping(p page, d result.Disk) {
	if d.Schedule != nil {
		p.row("Periodic", scheduleText(d.Schedule))
	}
	if len(d.Labels) > 0 {
		p.row("Labels", labelsText(d.Labels))
	}
	if d.Expires != nil {
		p.row("Expires", expiryText(d.Expires))
	}
}

var endingTexts = map[engine.Ending]string{
	engine.EndedNever:       "none has ended yet",
	engine.EndedClean:       "ended clean",
	engine.EndedInterrupted: "interrupted: it was closed while in use",
	engine.EndedCrash:       "ended in a crash",
	engine.EndedFenced:      "fenced: it lost the right to write",
	engine.EndedRestored:    "unknown: the disk was restored from the bucket",
}

func printReport(p page, d result.DiskStatus) {
	const maxListed = 20
	s, text := d.LastSession, endingTexts[engine.Ending(d.LastSession.Ended)]
	if s.EndedAt != nil {
		text += ", as of " + s.EndedAt.Local().Format(time.DateTime)
	}
	if s.Holder != "" {
		text += " (" + s.Holder + ")"
	}
	p.row("Last session", text)
	if s.LaterWritesMayBeLost && s.SurvivedUntil != nil {
		p.row("Survived",
			"every write up to "+s.SurvivedUntil.Local().Format(time.DateTime+".000")+"; later ones may be lost")
	} else if s.LaterWritesMayBeLost {
		p.row("Survived", "writes may be lost")
	}
	for _, path := range s.OpenForWrite[:min(len(s.OpenForWrite), maxListed)] {
		p.row("Was writing", quotePath(path))
	}
	if more := len(s.OpenForWrite) - maxListed; more > 0 {
		p.row("Was writing", fmt.Sprintf("and %d more, which --json lists", more))
	}
	if s.MoreOpenForWrite {
		p.row("Was writing", "perhaps other files")
	}
	for _, u := range d.UnfinishedInstalls {
		p.row("Unfinished install", fmt.Sprintf("%s in %s: %s", u.Manager, quotePath(u.Dir), u.Sign))
	}
	printTryRow(p, "Interrupted try", s.InterruptedTry)
	if s.InterruptedTry == nil || !s.InterruptedTry.BeganAt.Equal(d.LastTry.BeganAt) {
		printTryRow(p, "Last try", d.LastTry)
	}
	printTryRow(p, "Running try", d.RunningTry)
	p.row("Last good", orDash(d.LastGood))
	if d.SinceGood != nil {
		p.row("Since then", sinceText(d))
	}
}

func sinceText(d result.DiskStatus) string {
	t := *d.SinceGood
	text := tallyText(t)
	if d.Kind == string(engine.KindBlock) && t.Bytes > 0 {
		text = bytesText(t.Bytes) + " written"
	} else if t.Bytes > 0 {
		text += " (" + bytesText(t.Bytes) + ")"
	}
	if t.Partial && t == (result.Tally{Partial: true}) {
		return "not counted in time; see 'coppice diff " + d.Name + "@" + d.LastGood + " " + d.Name + "'"
	}
	if t.Partial {
		return "at least " + text
	}
	return text
}
