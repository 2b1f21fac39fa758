package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// These suites run an agent's usual work on a distant mount, and on a single server's own mount.

const localMount = "a local mount"

// goSourceArchive returns a tar of some folders of Go's own tree.
func (r *run) goSourceArchive(name string, folders ...string) string {
	root := strings.TrimSpace(string(r.exec("go", "env", "GOROOT")))
	r.exec("tar", append([]string{"-C", root, "-chf", r.path(name), "--mode=u+w"}, folders...)...)
	return r.path(name)
}

// npmPackages makes a package of each folder under src/*/ in an archive, so that npm needs no registry.
func (r *run) npmPackages(archive string) (packages []string) {
	root := r.path("packages")
	check(os.Mkdir(root, 0o755))
	r.exec("tar", "-C", root, "-xf", archive)
	folders := r.exec("find", root, "-mindepth", "3", "-maxdepth", "3", "-type", "d")
	for i, folder := range strings.Fields(string(folders)) {
		manifest := fmt.Sprintf(`{"name": "package-%d", "version": "1.0.0"}`, i)
		check(os.WriteFile(filepath.Join(folder, "package.json"), []byte(manifest), 0o644))
		packages = append(packages, folder+".tgz")
		r.exec("tar", "-C", filepath.Dir(folder), "-czf", folder+".tgz", filepath.Base(folder))
	}
	return packages
}

// agentJobs returns the jobs, which must run in order. The first two are those that peers run too.
func (r *run) agentJobs() []directoryJob {
	archive := r.goSourceArchive("part.tar", "src/net", "src/crypto")
	packages := r.npmPackages(archive)
	return []directoryJob{
		{"Untar Go's net and crypto", func(dir string) { r.exec("tar", "-C", dir, "-xf", archive) }},
		{"git add and commit of them", r.commitSource},
		{"pip install, of pip into a new venv", func(dir string) { r.exec("python3", "-m", "venv", dir+"/venv") }},
		{fmt.Sprintf("npm install of %d packages", len(packages)), func(dir string) {
			r.exec("npm", append([]string{
				"install", "--offline", "--no-audit", "--no-fund", "--no-update-notifier", "--silent",
				"--cache", r.path("npm-cache"), "--prefix", dir + "/project",
			}, packages...)...)
		}},
		{"rm -r of all that", func(dir string) {
			r.exec("rm", "-rf", dir+"/src", dir+"/.git", dir+"/venv", dir+"/project")
		}},
	}
}

// timeJobs times each job with an fsync after it, so that no candidate leaves its work for later.
func (r *run) timeJobs(jobs []directoryJob, dir string, record func(string, float64)) {
	for _, job := range jobs {
		syncHost()
		record(job.name, seconds(func() {
			job.work(dir)
			r.exec("sync", dir)
		}))
	}
}

// slowdownAllowed returns how many times as long as on a local mount a job may take.
func (d *distant) slowdownAllowed() float64 {
	if d.delay <= time.Millisecond {
		return 1.3
	}
	return 2
}

func distantWork(r *run, d *distant) {
	r.start()
	jobs := r.agentJobs()
	all := compareAll(*rounds,
		candidate{coppiceName, "", func(_ int, record func(string, float64)) {
			d.onNewDisk(func(dir string) { r.timeJobs(jobs, dir, record) })
		}},
		candidate{localMount, "", func(_ int, record func(string, float64)) {
			r.timeJobs(jobs, r.mountNew("disk"), record)
			r.discard("disk")
		}})
	for _, job := range jobs {
		all.figure(job.name, secs, localMount).ratioAtMost(d.slowdownAllowed())
	}
	for _, peer := range distantPeers {
		all[peer.name] = map[string]samples{}
		if installed(peer.program) && installed(peer.needs) {
			unmount := peer.mount(r, r.path("peer-mount"), d.delay)
			for _, job := range jobs[:2] { // One round takes minutes.
				all[peer.name][job.name] = once(r.within(jobTimeout(), func() { job.work(r.path("peer-mount")) }))
			}
			unmount()
		}
		for _, job := range jobs[:2] {
			all.figure(job.name, secs, peer.name).fasterBy(20)
		}
	}
}

// distantColdReads reads Go's source on new mounts, with an empty host cache.
func distantColdReads(r *run, d *distant) {
	r.start()
	archive := r.goSourceArchive("src.tar", "src")
	fill := func(dir string) {
		r.exec("tar", "-C", dir, "-xf", archive)
		r.commitSource(dir)
		time.Sleep(time.Second) // Git reads every file again that is as new as its index.
		r.exec("git", "-C", dir, "status", "--short")
	}
	fill(r.mountNew("source"))
	r.unmount(r.path("source"))
	must(d.CreateDisk(d.ctx, &coppicev1.CreateDiskRequest{Name: "source"}))
	func() {
		dir, unmount := d.mountFar("source")
		defer unmount()
		fill(dir)
	}()
	d.settle()

	jobs := []directoryJob{
		{"Cold grep -r of Go's source", func(dir string) { r.exec("grep", "-rl", "Conn", dir+"/src") }},
		{"Cold git status of it", func(dir string) { r.exec("git", "-C", dir, "status", "--short") }},
	}
	for _, job := range jobs {
		took := interleave(*rounds, func(int) float64 {
			d.emptyHostCache()
			dir, unmount := d.mountFar("source")
			defer unmount()
			return seconds(func() { job.work(dir) })
		}, func(int) float64 {
			dir := r.mount("source")
			defer r.unmount(dir)
			return seconds(func() { job.work(dir) })
		})
		figure{job.name, secs, took[0], localMount, took[1]}.ratioAtMost(2)
	}
}
