// Coppice-guest is a sandbox's init and its agent. As /init of an initrd it loads /modules/* in order and mounts
// /dev/vda, so the root disk needs nothing of ours. With no initrd it is /sbin/coppice-guest on that disk.
//
// Process 1 only reaps orphans, and keeps a second process running that answers the host.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

const (
	agentArg   = "--agent"
	rootDevice = "/dev/vda"
	// home has what the host tells the guest. Others see it read-only, and the agent writes it as its working
	// directory.
	home = "/run/coppice"
	// cgroup holds every command, and not the agent.
	cgroup = "/sys/fs/cgroup/sandbox"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("coppice-guest: ")
	if len(os.Args) == 2 && os.Args[1] == agentArg && os.Getppid() == 1 {
		log.Fatal(serve())
	} else if os.Getpid() != 1 {
		log.Fatal("this program is a sandbox's init process, and cannot run outside a sandbox")
	} else if err := boot(); err != nil {
		log.Print(err)
	} else {
		go keepAgent()
		asked := make(chan os.Signal, 1)
		signal.Notify(asked, unix.SIGTERM, unix.SIGINT, unix.SIGUSR1, unix.SIGUSR2) // as reboot and poweroff send
		<-asked
		log.Print("asked to shut down: ", cmp.Or(halt(), errors.New("done")))
	}
	log.Fatal(unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)) // which ends the VM
}

func boot() error {
	if os.Args[0] == "/init" {
		if err := enterRoot(); err != nil {
			return err
		}
	}
	const tame = unix.MS_NOSUID | unix.MS_NODEV
	for _, m := range []struct {
		kind, dir, options string
		flags              uintptr
	}{
		{"proc", "/proc", "", tame}, {"sysfs", "/sys", "", tame}, {"cgroup2", "/sys/fs/cgroup", "", tame}, {"devtmpfs", "/dev", "", 0},
		{"devpts", "/dev/pts", "gid=5,mode=620", 0}, {"tmpfs", "/dev/shm", "", tame}, {"tmpfs", "/run", "mode=755", tame},
	} {
		if err := mount(m.kind, m.dir, m.kind, m.flags, m.options); err != nil && !errors.Is(err, unix.EBUSY) { // the kernel may have
			return err
		}
	}
	for link, target := range map[string]string{"fd": "", "stdin": "0", "stdout": "1", "stderr": "2"} {
		if err := os.Symlink("/proc/self/fd/"+target, "/dev/"+link); err != nil {
			return err
		}
	}
	if hosts, _ := os.ReadFile("/etc/hosts"); len(hosts) == 0 { // as in a container image, whose runtime would fill it
		_ = os.WriteFile("/etc/hosts", []byte("127.0.0.1 localhost\n::1 localhost\n"), 0o644) // a full disk must still boot
	}
	if err := makeHome(); err != nil {
		return err
	}
	if err := os.Mkdir(cgroup, 0o755); err != nil {
		return err
	}
	if err := guest.BringUp("lo", netip.MustParseAddr("127.0.0.1"), 8); err != nil {
		return err
	}
	return guest.BringUp("eth0", guest.AgentAddress.Addr(), guest.LinkBits)
}

// makeHome gives the agent's folder a mount of its own, out of the way of whatever fills /run or empties it.
func makeHome() error {
	if err := mount("tmpfs", home, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	if err := os.Chdir(home); err != nil {
		return err
	}
	if err := mount(home, home, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	return mount("", home, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func mount(source, dir, kind string, flags uintptr, options string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, dir, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s at %s as %s: %w", source, dir, kind, err)
	}
	return nil
}

func enterRoot() error {
	if err := mount("devtmpfs", "/dev", "devtmpfs", 0, ""); err != nil {
		return err
	}
	modules, _ := filepath.Glob("/modules/*") // the pattern is well formed
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := unix.InitModule(image, ""); err != nil {
			return fmt.Errorf("load %s, which must be built for this kernel: %w", path, err)
		}
		if err := os.Remove(path); err != nil {
			return err
		}
	}
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(rootDevice); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	if err := mount(rootDevice, "/root", "ext4", 0, ""); err != nil {
		return err
	}
	if err := os.Chdir("/root"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	return os.Chdir("/")
}

func keepAgent() {
	for ; ; time.Sleep(100 * time.Millisecond) {
		agent, err := os.StartProcess("/proc/self/exe", []string{"coppice-guest", agentArg}, &os.ProcAttr{Files: []*os.File{nil, nil, os.Stderr}})
		if err != nil {
			log.Print(err)
			continue
		}
		for ended := 0; ended != agent.Pid; {
			ended, _ = unix.Wait4(-1, nil, 0, nil) // only a signal interrupts it
		}
		_ = agent.Release()
	}
}

// halt leaves the root disk clean.
func halt() error {
	signalAll(unix.SIGTERM)
	if !awaitCgroup("populated 0", 2*time.Second) {
		signalAll(unix.SIGKILL)
		awaitCgroup("populated 0", 5*time.Second)
	}
	unix.Sync()
	err := syncRoot()
	_ = unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_RDONLY, "") // or the next boot replays the journal
	return err
}

// signalAll reaches all but process 1 and the caller.
func signalAll(s unix.Signal) { _ = unix.Kill(-1, s) }

// syncRoot is syncfs, which unlike sync reports a failed write.
func syncRoot() error {
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.Syncfs(int(root.Fd()))
}
