//go:build e2e

package e2e

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// kernelDir is where make e2e-deps puts the guests' kernel.
var kernelDir = must(filepath.Abs("../bin/tools/kernel"))

const (
	// guestInit loads the drivers, and so stands in for a kernel that has them built in and is told init=/bin/sh.
	guestInit = `#!/bin/busybox sh
busybox mount -t devtmpfs none /dev
for module in /modules/*; do busybox insmod $module || exit; done
until test -e /dev/vda; do busybox sleep 0.05; done
busybox mount -t ext4 /dev/vda /root
busybox mount --move /dev /root/dev
exec busybox switch_root /root /bin/sh "$@"
`
	// guestShell runs the scripts that come from the console. Those of the guest's tools that are not busybox's come
	// first.
	guestShell = `export PATH=/usr/bin:/bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t tmpfs none /run; stty -echo; dmesg -n 1
echo @@ 0
while read -r script; do echo $script | base64 -d > /run/script; sh -eu /run/script < /dev/null
	printf '\n@@ %s\n' $?; done
`
)

// guestFiles makes "initrd", and the folder "root" with busybox in it.
func (s *site) guestFiles() {
	need(s.t, "qemu-system-x86_64", "busybox", "cpio", "mkfs.ext4", filepath.Join(kernelDir, "vmlinux"))
	s.sh(`mkdir -p initial/{bin,dev,modules,root} root/{bin,dev,proc,run,sys,tmp,usr/bin}
		for tree in initial root; do cp "$(command -v busybox)" $tree/bin; done
		for applet in $(busybox --list | grep -vx busybox); do ln -s busybox root/bin/$applet; done
		n=10; for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_mmio \
			virtio_blk; do
			cp %s/modules/$module.ko initial/modules/$((n++)).ko
		done`, kernelDir)
	require.NoError(s.t, os.WriteFile(s.path("initial/init"), []byte(guestInit), 0o755))
	require.NoError(s.t, os.WriteFile(s.path("root/shell"), []byte(guestShell), 0o644))
	s.sh("cd initial; find . | cpio --quiet -o -H newc > ../initrd")
}

// guest is a QEMU virtual machine, which needs no KVM.
type guest struct {
	t     *testing.T
	input io.Writer
	lines chan string
	kill  func()
	// prelude goes before each script.
	prelude string
}

// boot starts a guest from a file or an NBD URI.
func (s *site) boot(root string, options ...string) *guest {
	cmd := exec.Command("qemu-system-x86_64", append([]string{
		"-accel", "tcg", "-cpu", "max", "-M", "q35", "-m", "256", "-nodefaults", "-display", "none", "-serial", "stdio",
		"-no-reboot",
		"-kernel", kernelDir + "/vmlinux", "-initrd", s.path("initrd"),
		"-append", "console=ttyS0 quiet panic=-1 -- /shell",
		"-drive", "format=raw,if=virtio,discard=unmap,file=" + root,
	}, options...)...)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	g := &guest{t: s.t, input: must(cmd.StdinPipe()), lines: make(chan string, 10_000)}
	console := bufio.NewScanner(must(cmd.StdoutPipe()))
	require.NoError(s.t, cmd.Start())
	go func() {
		defer close(g.lines)
		for console.Scan() {
			g.lines <- strings.TrimSpace(console.Text())
		}
	}()
	g.kill = sync.OnceFunc(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	s.t.Cleanup(g.kill)
	g.await("the boot")
	return g
}

// sh is like site.sh, but runs the script in the guest.
func (g *guest) sh(format string, args ...any) string {
	g.t.Helper()
	script := fmt.Sprintf(format, args...)
	// If the guest has stopped, await reports that.
	_, _ = fmt.Fprintln(g.input, base64.StdEncoding.EncodeToString([]byte(g.prelude+script)))
	return g.await(script)
}

func (g *guest) await(what string) string {
	g.t.Helper()
	var output string
	for {
		select {
		case line, running := <-g.lines:
			require.True(g.t, running, "the guest stopped during %s\n%s", what, output)
			if _, status, ended := strings.Cut(line, "@@ "); ended {
				require.Equal(g.t, "0", status, "%s\n%s", what, output)
				return strings.TrimSpace(output)
			}
			output += line + "\n"
		case <-time.After(10 * time.Minute):
			require.Fail(g.t, "the guest hangs", "%s\n%s", what, output)
		}
	}
}

// install copies programs into a guest's root folder, with their libraries.
func (s *site) install(root string, programs ...string) {
	need(s.t, programs...)
	s.sh(`mkdir -p %[1]s/usr/bin; for program in %[2]s; do
		path=$(type -P $program); cp $path %[1]s/usr/bin
		for library in $(ldd $path 2> /dev/null | grep -o '/[^ ]*'); do
			test -e %[1]s$library || cp --parents $library %[1]s; done
	done`, root, strings.Join(programs, " "))
}

// nestedClock is a script for a guest. It sets BOOT_ARGS for a nested guest, which cannot calibrate its own clock.
const nestedClock = `export BOOT_ARGS=$(dmesg | sed -n 's/.*Detected \([0-9]*\)\.\([0-9]*\) MHz.*/tsc_early_khz=\1\2/p')
`

// bootHost starts a guest to attach disks in, which has the kernel's NBD, FUSE and KVM. It calls the server at an
// address on this machine's loopback. It has the given programs, and in its root the given files.
func (s *site) bootHost(address string, cpus int, programs []string, files ...string) *guest {
	s.sh("cp -a root host")
	s.install("host", append(programs, binDir+"/coppice", "blockdev", "dash", "fsfreeze", "mkfs.ext4", "mount",
		"resize2fs", "sync", "umount")...)
	s.sh(`mkdir host/{etc,modules}; ln -s /proc/mounts host/etc/mtab; cp /etc/mke2fs.conf host/etc
		ln -sf ../usr/bin/dash host/bin/sh; cp -t host initrd %s
		cp %s/modules/{failover,net_failover,virtio_net,nbd,tun,fuse,irqbypass,kvm,kvm-amd}.ko host/modules
		mkfs.ext4 -q -d host host.img 8G`, strings.Join(files, " "), kernelDir)
	token := s.sh("coppice token create 2> /dev/null")
	g := s.boot(s.path("host.img"), "-m", "3072", "-smp", fmt.Sprint(cpus),
		"-nic", "user,model=virtio-net-pci,ipv6=off")
	g.sh(`for module in failover net_failover virtio_net nbd tun fuse irqbypass kvm kvm-amd; do
			insmod /modules/$module.ko; done
		ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0`)
	// QEMU passes 10.0.2.2 on to loopback.
	g.prelude = fmt.Sprintf("export COPPICE_SERVER=http://%s COPPICE_TOKEN=%s COPPICE_INSECURE=true\n",
		strings.Replace(address, "127.0.0.1", "10.0.2.2", 1), token)
	return g
}
