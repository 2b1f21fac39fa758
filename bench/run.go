package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// run is one suite's scratch directory and server. Any error ends the suite, through check.
type run struct {
	*launch.Server
	ctx     context.Context
	dir     string
	program string // the build of Coppice that it runs

	largeDisks bool // block disks are three times their usual size
}

type failure struct{ error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func inScratch(ctx context.Context, suite func(*run)) (err error) {
	r := &run{ctx: ctx, program: *binary}
	if r.dir, err = os.MkdirTemp(*parent, "coppice-bench"); err != nil {
		return err
	}
	defer func() {
		cause := recover()
		if r.Server != nil {
			err = r.Stop()
		}
		err = errors.Join(err, os.RemoveAll(r.dir))
		if failed, ok := cause.(failure); ok {
			err = errors.Join(failed.error, err)
		} else if cause != nil {
			panic(cause)
		}
	}()
	suite(r)
	return nil
}

func (r *run) path(name string) string { return filepath.Join(r.dir, name) }

func (r *run) start(flags ...string) {
	r.Server = must(launch.Start(r.program, r.path("data"), r.path("server.log"), flags...))
}

// prepare fills the store through the library, which is the quickest way, then starts the server.
func (r *run) prepare(fill func(*engine.Engine)) {
	e := must(engine.Open(r.path("data"), engine.Options{}))
	fill(e)
	check(e.Close())
	r.start()
}

func (r *run) createBlock(name string, size int64) {
	must(r.CreateDisk(r.ctx, &coppicev1.CreateDiskRequest{Name: name, Kind: string(engine.KindBlock), Size: size}))
}

// mountNew makes a files disk and returns where it is mounted.
func (r *run) mountNew(name string) string {
	must(r.CreateDisk(r.ctx, &coppicev1.CreateDiskRequest{Name: name}))
	return r.mount(name)
}

func (r *run) mount(name string) string {
	must(r.Mount(r.ctx, &coppicev1.MountRequest{Mount: &coppicev1.Mount{Ref: name, Dir: r.path(name)}}))
	return r.path(name)
}

func (r *run) flush() { must(r.Flush(r.ctx, &coppicev1.FlushRequest{})) }

func (r *run) unmount(dir string) { must(r.Unmount(r.ctx, &coppicev1.UnmountRequest{Dir: dir})) }

func (r *run) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(r.ctx, program, args...)
	cmd.Stderr = os.Stderr
	return cmd
}

func (r *run) exec(program string, args ...string) []byte {
	output, err := r.command(program, args...).Output()
	if err != nil {
		check(fmt.Errorf("%s: %w", program, err))
	}
	return output
}

func (r *run) coppice(args ...string) string {
	return strings.TrimSpace(string(r.exec(r.program, append([]string{"--data", r.DataDir}, args...)...)))
}

// withoutCancel returns a copy of the run that an interruption does not cancel. It is for undoing what would outlive
// the server.
func (r *run) withoutCancel() *run {
	return &run{Server: r.Server, ctx: context.WithoutCancel(r.ctx), dir: r.dir, program: r.program}
}

// discard removes a disk and frees its space now, so that no later turn pays for that.
func (r *run) discard(disk string) {
	must(r.Remove(r.ctx, &coppicev1.RemoveRequest{Ref: disk, Force: true, Purge: true}))
	r.coppice("gc", "--grace", "0s")
}
