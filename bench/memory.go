package main

import (
	"fmt"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
)

const (
	manyDisks = 10_000
	idleTime  = 20 * time.Second
	idleLimit = 100 << 20
)

// memory watches the server's resident size under the default budget, as the store grows.
func memory(r *run) {
	r.start()
	r.reportIdle("an empty store")

	files := humanize.Comma(int64(*manyFiles)) + " files"
	r.importFiles(r.Client, "many", *manyFiles, inManyDirs)
	stream := must(r.Export(r.ctx, &coppicev1.ExportRequest{Ref: "many"}))
	for stream.Receive() {
	}
	check(stream.Err())
	r.coppice("check")
	r.reportPeak("writing, reading and checking " + files)
	r.reportIdle(files)

	r.Kill()
	r.start()
	for i := range scaled(manyDisks) {
		r.importFiles(r.Client, fmt.Sprint("disk", i), 10, inManyDirs)
	}
	r.reportPeak("adding " + scaledText(manyDisks) + " disks")
	r.Kill()
	r.start()
	figure{name: "Ready after a crash with all of that", unit: secs, ours: once(r.Startup.Seconds())}.atMost(2)
	r.reportIdle("all of that")
}

func (r *run) reportPeak(doing string) {
	figure{name: "Peak memory, " + doing, unit: mib, ours: once(must(r.PeakMemory()))}.atMost(engine.DefaultMemory)
}

func (r *run) reportIdle(with string) {
	time.Sleep(idleTime)
	figure{name: "Idle memory with " + with, unit: mib, ours: once(must(r.Memory()))}.atMost(idleLimit)
}

func inManyDirs(i int) string { return fmt.Sprintf("dir%d/file%d", i/filesPerDir, i) }

// importFiles makes a disk of small files.
func (r *run) importFiles(c *client.Client, disk string, n int, name func(int) string) {
	stream := must(c.ImportDisk(r.ctx))
	check(stream.Send(&coppicev1.ImportDiskRequest{
		Step: &coppicev1.ImportDiskRequest_Disk{Disk: &coppicev1.CreateDiskRequest{Name: disk}},
	}))
	for i := range n {
		path := []byte(name(i))
		entry := &coppicev1.Entry{Path: path, Mode: syscall.S_IFREG | 0o644, Size: int64(len(path))}
		piece := &coppicev1.Piece{Entry: entry, Data: path}
		check(stream.Send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_Piece{Piece: piece}}))
	}
	check(stream.Send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_End{End: true}}))
	must(stream.CloseAndReceive())
}
