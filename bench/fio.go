package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

const diskSize = 1 << 30

// These are fio's options for each job.
const (
	sequentialWrite = "--rw=write --bs=1m --iodepth=8 --end_fsync=1"
	sequentialRead  = "--rw=read --bs=1m --iodepth=8"
	randomRead      = "--rw=randread --bs=4k --iodepth=32 --time_based --runtime=2"
	randomWrite     = "--rw=randwrite --bs=4k --iodepth=32 --time_based --runtime=2"
	syncedWrite     = "--rw=randwrite --bs=4k --iodepth=1 --fsync=1 --time_based --runtime=2"
)

// onWholeDisk makes a job cover the whole of a scaled disk.
func onWholeDisk(job string) string { return fmt.Sprint(job, " --size=", scaledDisk()) }

type fioResult struct {
	Read, Write struct {
		IOPS      float64
		Bandwidth float64 `json:"bw_bytes"`
		Bytes     float64 `json:"io_bytes"`
	}
}

func fioArgs(uri, job string, more ...string) []string {
	return slices.Concat([]string{
		"--name=job", "--ioengine=nbd", "--uri=" + uri, fmt.Sprint("--size=", diskSize / *shrink),
	}, strings.Fields(job), more)
}

// load runs a job until it is stopped.
func (r *run) load(uri, job string) (stop func()) {
	fio := exec.CommandContext(r.ctx,
		"fio", fioArgs(uri, job, "--thread", "--time_based", "--runtime=600", "--randrepeat=0")...)
	check(fio.Start())
	return func() { kill(fio) }
}

// kill ends a process at once, and waits for it.
func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

func (r *run) fio(uri, job string) fioResult {
	r.exec("fio", fioArgs(uri, job, "--output-format=json", "--output="+r.path("fio.json"))...)
	text := must(os.ReadFile(r.path("fio.json")))
	var report struct{ Jobs []fioResult }
	// fio prints notes before the JSON.
	check(json.Unmarshal(text[max(0, strings.IndexByte(string(text), '{')):], &report))
	return report.Jobs[0]
}
