package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// mountLinked mounts a linked disk on a new server, whose own store stays in its data directory.
func (s *bucketRun) mountLinked(prefix, dir string) (unmount func()) {
	s.stop()
	// The cache must hold everything that a warm read reads.
	s.start("--cache-size", fmt.Sprint(max(engine.DefaultCacheSize, scaled[int64](3<<30))))
	must(s.CreateDisk(s.ctx, &coppicev1.CreateDiskRequest{
		Name: "linked", Link: &coppicev1.LinkOptions{Url: bucketURL(prefix, s.proxy.URL)},
	}))
	must(s.Mount(s.ctx, &coppicev1.MountRequest{Mount: &coppicev1.Mount{Ref: "linked", Dir: dir}}))
	return func() {
		s.flush()
		s.stop()
	}
}

// mountRclone mounts a bucket with rclone's write cache on, without which git fails. Reads bypass that cache, which is
// quicker.
func (s *bucketRun) mountRclone(prefix, dir string) (unmount func()) {
	remote := fmt.Sprintf(":s3,provider=Minio,env_auth=true,no_check_bucket=true,endpoint='%s':%s/%s", s.proxy.URL,
		launch.Bucket, prefix)
	return s.mountPeer(dir, "rclone", "mount", remote, dir, "--config", os.DevNull,
		"--vfs-cache-mode", "writes", "--cache-dir", s.path("peer"), "--links", "-q")
}

func (s *bucketRun) mountS3FS(prefix, dir string) (unmount func()) {
	check(os.WriteFile(s.path("s3fs"), []byte(launch.MinIOUser+":"+launch.MinIOPassword), 0o600))
	return s.mountPeer(dir, "s3fs", launch.Bucket+":/"+prefix, dir, "-f", "-o",
		"url="+s.proxy.URL+",use_path_request_style,endpoint=us-east-1,passwd_file="+s.path("s3fs")+",tmpdir="+
			s.path("peer"))
}

// mountJuiceFS mounts JuiceFS on a database and a MinIO of its own. Unless delay is zero, it delays the traffic to
// MinIO in each direction. With --writeback it uploads in the background, as Coppice does.
func (r *run) mountJuiceFS(dir, meta string, delay time.Duration) (unmount func()) {
	useMinIOCredentials()
	check(os.MkdirAll(r.path("peer"), 0o755))
	minio := must(launch.MinIO(r.path("peer")))
	toMinIO, address := startRelay(minio.Address, delay), minio.Address
	if delay > 0 {
		address = toMinIO.Addr().String()
	}
	r.exec("juicefs", "format", "--no-agent", "--quiet", "--storage", "minio", "--bucket",
		"http://"+address+"/"+launch.Bucket,
		"--access-key", launch.MinIOUser, "--secret-key", launch.MinIOPassword, meta, "volume")
	mounted := r.mountPeer(dir, "juicefs", "mount", "--no-agent", "--no-usage-report", "--no-syslog", "--metrics",
		"127.0.0.1:0", "--backup-meta", "0",
		"--writeback", "--cache-dir", r.path("peer/cache"), meta, dir)
	return func() {
		defer mounted()
		defer toMinIO.stop()
		minio.Stop()
	}
}

func (r *run) mountPeer(dir, program string, args ...string) (unmount func()) {
	check(os.MkdirAll(dir, 0o755))
	check(os.MkdirAll(r.path("peer"), 0o755))
	cmd := exec.Command(program, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM, Setpgid: true}
	check(cmd.Start())
	unmount = func() {
		_ = syscall.Unmount(dir, syscall.MNT_DETACH)
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_ = cmd.Wait()
		check(os.RemoveAll(r.path("peer")))
	}
	for began := time.Now(); !must(mountinfo.Mounted(dir)); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > 20*time.Second {
			unmount()
			check(fmt.Errorf("%s did not mount the bucket", program))
		}
	}
	return unmount
}

// jobTimeout is how long a candidate may take over a job. If it is stopped, that time is recorded for the job and for
// those after it.
func jobTimeout() time.Duration { return time.Duration(*scale) * 100 * time.Second }

// within returns the seconds that work takes, or the limit if the programs that it runs had to be stopped.
func (r *run) within(limit time.Duration, work func()) (took float64) {
	whole := r.ctx
	ctx, cancel := context.WithTimeout(whole, limit)
	defer func() {
		r.ctx = whole
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			_ = recover()
			took = limit.Seconds()
		}
		cancel()
	}()
	r.ctx = ctx
	return seconds(work)
}

// bucketPeers names the other programs that mount buckets.
var bucketPeers = []string{"rclone", "s3fs"}

type directoryJob struct {
	name string
	work func(dir string)
}

// compareWithPeers times some jobs on a linked disk and on each of bucketPeers, with a new mount each round.
func (s *bucketRun) compareWithPeers(prefix func() string, jobs ...directoryJob) samplesByName {
	through := func(mount func(prefix, dir string) (unmount func())) func(int, func(string, float64)) {
		return func(_ int, record func(string, float64)) {
			defer mount(prefix(), s.path("mount"))()
			var took float64
			for _, job := range jobs {
				syncHost()
				if took < jobTimeout().Seconds() {
					took = s.within(jobTimeout(), func() { job.work(s.path("mount")) })
				}
				record(job.name, took)
			}
		}
	}
	return compareAll(*rounds, candidate{coppiceName, "", through(s.mountLinked)},
		candidate{"rclone", "rclone", through(s.mountRclone)}, candidate{"s3fs", "s3fs", through(s.mountS3FS)})
}

func (all samplesByName) fasterThanBucketPeers(job string, by float64) {
	for _, peer := range bucketPeers {
		all.figure(job, secs, peer).fasterBy(by)
	}
}
