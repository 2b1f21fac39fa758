package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine"
)

const (
	largeObject = 1 << 30
	smallFiles  = 1000
)

func smallFile(i int) (path, content string) {
	return fmt.Sprintf("src/pkg%02d/file%03d.txt", i/20, i), strings.Repeat(fmt.Sprintln("line of file", i), 200)
}

// upload puts objects under a prefix, bypassing the proxy. It adds a marker for each folder, which s3fs needs.
func (s *bucketRun) upload(prefix string, objects map[string]string) {
	all := map[string]string{prefix + "/": ""}
	for key, content := range objects {
		all[prefix+"/"+key] = content
		for dir := filepath.Dir(key); dir != "."; dir = filepath.Dir(dir) {
			all[prefix+"/"+dir+"/"] = ""
		}
	}
	bucket := s.open("", "http://"+s.minio.Address)
	var uploads errgroup.Group
	uploads.SetLimit(8)
	for key, content := range all {
		uploads.Go(func() error {
			_, err := bucket.Put(s.ctx, key, backends.Text(content), backends.Condition{})
			return err
		})
	}
	check(uploads.Wait())
}

func readThrough(path string) {
	f := must(os.Open(path))
	defer f.Close()
	must(io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{f}, make([]byte, 1<<20)))
}

func largeName(i int64) string { return fmt.Sprint("large", i) }

// uploadLarge stores an object for each step of the scale, and returns what each holds.
func (s *bucketRun) uploadLarge() []byte {
	large := make([]byte, largeObject)
	must(rand.Read(large))
	for i := range *scale {
		s.upload("reads", map[string]string{largeName(i): string(large)})
	}
	return large
}

func (s *bucketRun) uploadSmall() {
	objects := map[string]string{}
	for i := range scaled(smallFiles) {
		path, content := smallFile(i)
		objects[path] = content
	}
	s.upload("reads", objects)
}

func readLarge(dir string) {
	for i := range *scale {
		readThrough(filepath.Join(dir, largeName(i)))
	}
}

func (s *bucketRun) grepSmall(dir string) {
	s.exec("grep", "-r", "-c", "file 7", filepath.Join(dir, "src"))
}

func linkedSequential(s *bucketRun) {
	s.uploadLarge()
	job := "Cold sequential read of " + scaledText(1) + " GiB"
	s.compareWithPeers(func() string { return "reads" }, directoryJob{job, readLarge}).fasterThanBucketPeers(job, 1)
}

func linkedGrep(s *bucketRun) {
	s.uploadSmall()
	job := "Cold grep -r of " + scaledText(smallFiles) + " small files"
	s.compareWithPeers(func() string { return "reads" }, directoryJob{job, s.grepSmall}).fasterThanBucketPeers(job, 3)
}

const ordinaryDisk = "an ordinary files disk"

// onBothDisks does rounds of work on the mounts of a linked disk and of an ordinary one, in turn.
func (s *bucketRun) onBothDisks(rounds int, work func(dir string) float64) []samples {
	return interleave(rounds,
		func(int) float64 { return work(s.path("linked")) },
		func(int) float64 { return work(s.path("plain")) })
}

// remounted returns a function that times some work on a new mount, of which the kernel has nothing cached.
func (s *bucketRun) remounted(work func(dir string)) func(dir string) float64 {
	return func(dir string) float64 {
		s.unmount(dir)
		s.mount(filepath.Base(dir))
		return seconds(func() { work(dir) })
	}
}

// linkedWarmGrep measures warm reads of small files beside an ordinary files disk.
func linkedWarmGrep(s *bucketRun) {
	s.uploadSmall()
	defer s.mountLinked("reads", s.path("linked"))()
	s.exec("cp", "-r", s.path("linked/src"), s.mountNew("plain"))
	s.flush()
	grep, job := s.remounted(s.grepSmall), "Warm grep -r of "+scaledText(smallFiles)+" small files"
	took := s.onBothDisks(*rounds*5, grep)
	figure{job, ms, took[0], ordinaryDisk, took[1]}.ratioAtMost(1.2)
	took = s.onBothDisks(*rounds, func(dir string) float64 {
		time.Sleep(engine.DefaultRefresh)
		return grep(dir)
	})
	figure{"The same once --refresh has run out", ms, took[0], ordinaryDisk, took[1]}.ratioAtMost(1.3)
}

// linkedWarm measures warm reads of a large file, and syncs, beside an ordinary files disk.
func linkedWarm(s *bucketRun) {
	large := s.uploadLarge()
	defer s.mountLinked("reads", s.path("linked"))()
	plain := s.mountNew("plain")
	for i := range *scale {
		check(os.WriteFile(filepath.Join(plain, largeName(i)), large, 0o644))
	}
	readLarge(s.path("linked"))
	s.flush()
	took := s.onBothDisks(*rounds*3, s.remounted(readLarge))
	figure{"Warm read of " + scaledText(1) + " GiB", secs, took[0], ordinaryDisk, took[1]}.ratioAtMost(1.2)
	took = s.onBothDisks(*rounds*3, func(dir string) float64 {
		const writes = 2000
		f := must(os.Create(filepath.Join(dir, "synced")))
		defer f.Close()
		return seconds(func() {
			for i := range writes {
				must(f.WriteAt(large[:4096], int64(i%256)*4096))
				check(f.Sync())
			}
		}) / writes
	})
	figure{"4 KiB write and fsync", ms, took[0], ordinaryDisk, took[1]}.ratioAtMost(1.2)
}

// linkedWork unpacks small files and commits them, beside the peers.
func linkedWork(s *bucketRun) {
	for i := range scaled(smallFiles) {
		path, content := smallFile(i)
		check(os.MkdirAll(filepath.Dir(s.path(path)), 0o755))
		check(os.WriteFile(s.path(path), []byte(content), 0o644))
	}
	s.exec("tar", "-C", s.dir, "-cf", s.path("src.tar"), "src")
	newPrefix := func() string {
		prefix := "work-" + rand.Text()
		s.upload(prefix, nil)
		return prefix
	}
	unpack := directoryJob{
		"Untar " + scaledText(smallFiles) + " small files", func(dir string) {
			s.exec("tar", "-C", dir, "-xf", s.path("src.tar"))
		},
	}
	commit := directoryJob{"git add and commit of them", s.commitSource}
	all := s.compareWithPeers(newPrefix, unpack, commit)
	all.fasterThanBucketPeers(unpack.name, 3)
	all.fasterThanBucketPeers(commit.name, 3)
}
