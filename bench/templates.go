package main

import (
	"fmt"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// templates compares creating a sandbox from a template with booting one, each until a command has run.
func templates(r *run) {
	r.start()
	r.coppice("create", "base", "--from", guestFile("rootfs.img"))
	r.coppice("template", "create", "booted", "--from", "base", "--runtime", "qemu",
		"--kernel", guestFile("vmlinuz"), "--initrd", guestFile("initrd"), "--memory", fmt.Sprint(guestMiB<<20))
	untilCommand := func(create func(name string)) func(int) float64 {
		return func(int) float64 {
			r.settle()
			began := time.Now()
			create("box")
			r.inSandbox("box", "true")
			took := time.Since(began)
			must(r.RemoveSandbox(r.ctx, &coppicev1.RemoveSandboxRequest{Name: "box"}))
			return took.Seconds()
		}
	}
	times := interleave(*rounds,
		untilCommand(func(name string) {
			must(r.BootSandbox(r.ctx, &coppicev1.CreateSandboxRequest{Name: name, Template: "booted"}, nil, nil))
		}),
		untilCommand(func(name string) { r.bootEmptySandbox(name, guestMiB<<20) }))
	figure{"Create from a template, until a command has run", ms, times[0], "a boot", times[1]}.fasterBy(5)
}
