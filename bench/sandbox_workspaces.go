package main

import (
	"fmt"
	"io"
	"os"
	"strings"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// workspaces compares work on small files in a sandbox's workspace with the same work on its root disk.
func workspaces(r *run) {
	r.start()
	r.coppice("create", "base", "--from", guestFile("rootfs.img"))
	r.coppice("create", "project")
	r.coppice("sandbox", "create", "box", "--from", "base", "--workspace", "project:/work", "--runtime", "qemu",
		"--kernel", guestFile("vmlinuz"), "--initrd", guestFile("initrd"), "--memory", fmt.Sprint(guestMiB<<20))
	goRoot := strings.TrimSpace(string(r.exec("go", "env", "GOROOT")))
	r.exec("tar", "-C", goRoot+"/src/internal", "-chf", r.path("src.tar"), "--mode=u+w", "types", "syscall")
	archive := must(os.Open(r.path("src.tar")))
	defer archive.Close()
	must(r.RunInSandbox(r.ctx, &coppicev1.ExecRequest{Name: "box", Command: []string{"sh", "-c", "cat > /src.tar"}},
		archive, io.Discard, os.Stderr))

	compare := func(name, script string) {
		in := func(parent string) func(int) float64 {
			return func(round int) float64 {
				r.settle()
				return seconds(func() {
					r.inSandbox("box",
						fmt.Sprintf("mkdir -p %[1]s/%[2]d; cd %[1]s/%[2]d; %[3]s", parent, round, script))
				})
			}
		}
		times := interleave(*rounds, in("/work"), in("/root"))
		figure{name, ms, times[0], "the root disk", times[1]}.withoutTarget()
	}
	const grep = "grep -rl absent-text .; test $? = 1"
	compare("Untar small files in a workspace", "tar -xf /src.tar")
	compare("The first grep of them", grep)
	r.inSandbox("box", "cd /work; "+grep) // After a file's first read, the kernel asks for its attributes again.
	compare("A warm grep", grep)
	must(r.RemoveSandbox(r.ctx, &coppicev1.RemoveSandboxRequest{Name: "box"}))
}
