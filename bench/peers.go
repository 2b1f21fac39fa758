package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/launch"
)

// A bucketMounter mounts a prefix of the bucket with nothing cached, until its result is called.
type bucketMounter struct {
	name  string
	mount func(s *site, prefix, dir string) (unmount func())
}

var bucketMounters = []bucketMounter{{"Coppice", (*site).mountLinked}, {"rclone", (*site).mountRclone}, {"s3fs", (*site).mountS3FS}}

// mountLinked leaves the server's own store in its data directory, as it is with no --bucket.
func (s *site) mountLinked(prefix, dir string) (unmount func()) {
	s.stop()
	s.start()
	must(s.CreateDisk(s.ctx, &coppicev1.CreateDiskRequest{Name: "linked", Link: &coppicev1.LinkOptions{Url: bucketURL(prefix, s.proxy.URL)}}))
	must(s.Mount(s.ctx, &coppicev1.MountRequest{Mount: &coppicev1.Mount{Ref: "linked", Dir: dir}}))
	return func() {
		s.flush()
		s.stop()
	}
}

// mountRclone turns on the cache for writes, without which git fails. Reads go past it, which is quicker.
func (s *site) mountRclone(prefix, dir string) (unmount func()) {
	remote := fmt.Sprintf(":s3,provider=Minio,env_auth=true,no_check_bucket=true,endpoint='%s':%s/%s", s.proxy.URL, launch.Bucket, prefix)
	return s.mountPeer(dir, "rclone", "mount", remote, dir, "--config", os.DevNull, "--vfs-cache-mode", "writes", "--cache-dir", s.path("peer"), "--links", "-q")
}

func (s *site) mountS3FS(prefix, dir string) (unmount func()) {
	return s.mountPeer(dir, "s3fs", launch.Bucket+":/"+prefix, dir, "-f", "-o",
		"url="+s.proxy.URL+",use_path_request_style,endpoint=us-east-1,passwd_file="+s.path("peer/s3fs")+",tmpdir="+s.path("peer"))
}

func (s *site) mountPeer(dir, program string, args ...string) (unmount func()) {
	check(errors.Join(os.MkdirAll(dir, 0o755), os.MkdirAll(s.path("peer"), 0o755)))
	check(os.WriteFile(s.path("peer/s3fs"), []byte(launch.MinIOUser+":"+launch.MinIOPassword), 0o600))
	cmd := exec.Command(program, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	check(cmd.Start())
	unmount = func() {
		_, _, _ = syscall.Unmount(dir, syscall.MNT_DETACH), cmd.Process.Kill(), cmd.Wait()
		check(os.RemoveAll(s.path("peer")))
	}
	for began := time.Now(); !must(mountinfo.Mounted(dir)); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > 20*time.Second {
			unmount()
			check(fmt.Errorf("%s did not mount the bucket", program))
		}
	}
	return unmount
}

// jobPatience is when a contestant is stopped, and has lost this job and the next.
const jobPatience = 100 * time.Second

// within returns the seconds that work takes, or infinity if the programs that it runs had to be stopped.
func (r *run) within(limit time.Duration, work func()) (took float64) {
	whole := r.ctx
	ctx, cancel := context.WithTimeout(whole, limit)
	defer func() {
		if r.ctx = whole; errors.Is(ctx.Err(), context.DeadlineExceeded) {
			_, took = recover(), math.Inf(1)
		}
		cancel()
	}()
	r.ctx = ctx
	return seconds(work)
}

// besidePeers returns what each of the bucketMounters takes for some jobs, by job. Each round has a new mount.
func (s *site) besidePeers(rounds int, prefix func() string, jobs ...func(dir string)) (ours, peer []float64, peerName []string) {
	samples := make([][][]float64, len(jobs)) // by job and mounter
	for job := range samples {
		samples[job] = make([][]float64, len(bucketMounters))
	}
	for range rounds {
		for i, m := range bucketMounters {
			func() {
				defer m.mount(s, prefix(), s.path("mount"))()
				var took float64
				for job, work := range jobs {
					if settle(); !math.IsInf(took, 1) {
						took = s.within(jobPatience, func() { work(s.path("mount")) })
					}
					samples[job][i] = append(samples[job][i], took)
				}
			}()
		}
	}
	for _, took := range samples {
		faster := 1
		if median(took[2]) < median(took[1]) {
			faster = 2
		}
		ours, peer, peerName = append(ours, median(took[0])), append(peer, median(took[faster])), append(peerName, bucketMounters[faster].name)
	}
	return ours, peer, peerName
}
