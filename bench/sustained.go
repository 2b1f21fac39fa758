package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// sustainedWrites writes at random over a full disk for five minutes, by when its map is far larger than the server's
// memory and the cleaner is at work. It is one long job, so it has one round.
func sustainedWrites(r *run) {
	const duration, first, last = 300, 10, 60 // in seconds
	size := fmt.Sprint(" --size=", 8*scaledDisk())
	r.start("--memory", "256MiB")
	r.createBlock("disk", 8*scaledDisk())
	r.fio(r.NBD("disk"), sequentialWrite+size)
	r.flush()
	syncHost()

	r.fio(r.NBD("disk"), fmt.Sprint(randomWrite, size, " --runtime=", duration,
		" --norandommap --log_avg_msec=1000 --write_iops_log=", r.path("writes")))
	log := string(must(os.ReadFile(r.path("writes_iops.1.log"))))
	figure{
		fmt.Sprintf("Random writes over a full %s GiB disk with --memory 256MiB, fifth minute", scaledText(8)), perSec,
		once(meanRate(log, duration-last, duration)), "the first ten seconds", once(meanRate(log, 0, first)),
	}.ratioAtLeast(0.7)
	figure{name: "Peak memory, through those writes", unit: mib, ours: once(must(r.PeakMemory()))}.atMost(256 << 20)
}

// meanRate averages one of fio's logs between two times, in seconds. Each line has a time in milliseconds, and the rate
// since the line before. A stall makes that longer than a second.
func meanRate(log string, from, to float64) float64 {
	var requests, previous float64
	for line := range strings.Lines(log) {
		fields := strings.Split(line, ", ")
		at, rate := must(strconv.ParseFloat(fields[0], 64))/1000, must(strconv.ParseFloat(fields[1], 64))
		requests += rate * max(0, min(at, to)-max(previous, from))
		previous = at
	}
	return requests / (to - from)
}
