// Coppice-guest is a sandbox's init and its agent. As /init of an initrd it loads /modules/* in order and mounts
// /dev/vda, so the root disk needs nothing of ours. With no initrd it is /sbin/coppice-guest on that disk.
//
// Process 1 reaps orphans, relays workspaces, and keeps a second process running that answers the host.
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
	// agentDir holds what the host tells the guest. It is mounted read-only, and the agent writes it through its
	// working directory.
	agentDir = "/run/coppice"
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
		go superviseAgent()
		signals := make(chan os.Signal, 1)
		// The reboot and poweroff commands send these.
		signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGUSR1, unix.SIGUSR2)
		<-signals
		log.Print("asked to shut down: ", cmp.Or(halt(), errors.New("done")))
	}
	log.Fatal(unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)) // A reboot ends the VM.
}

func boot() error {
	if os.Args[0] == "/init" {
		if err := enterRoot(); err != nil {
			return err
		}
	}
	const restricted = unix.MS_NOSUID | unix.MS_NODEV
	for _, m := range []struct {
		kind, dir, options string
		flags              uintptr
	}{
		{"proc", "/proc", "", restricted}, {"sysfs", "/sys", "", restricted},
		{"cgroup2", "/sys/fs/cgroup", "", restricted}, {"devtmpfs", "/dev", "", 0},
		{"devpts", "/dev/pts", "gid=5,mode=620", 0}, {"tmpfs", "/dev/shm", "", restricted},
		{"tmpfs", "/run", "mode=755", restricted},
	} {
		// The kernel may have mounted it already.
		if err := mount(m.kind, m.dir, m.kind, m.flags, m.options); err != nil && !errors.Is(err, unix.EBUSY) {
			return err
		}
	}
	for link, target := range map[string]string{"fd": "", "stdin": "0", "stdout": "1", "stderr": "2"} {
		if err := os.Symlink("/proc/self/fd/"+target, "/dev/"+link); err != nil {
			return err
		}
	}
	// A container image leaves this file for its runtime to fill.
	if hosts, _ := os.ReadFile("/etc/hosts"); len(hosts) == 0 {
		// A full disk must still boot.
		_ = os.WriteFile("/etc/hosts", []byte("127.0.0.1 localhost\n::1 localhost\n"), 0o644)
	}
	if err := makeAgentDir(); err != nil {
		return err
	}
	if err := os.Mkdir(cgroup, 0o755); err != nil {
		return err
	}
	if err := guest.BringUp("lo", netip.MustParseAddr("127.0.0.1"), 8); err != nil {
		return err
	}
	if err := guest.BringUp("eth0", guest.AgentAddress.Addr(), guest.LinkBits); err != nil {
		return err
	}
	return serveMounts()
}

// makeAgentDir gives the agent's folder a mount of its own, so that filling or emptying /run does not affect it.
func makeAgentDir() error {
	if err := mount("tmpfs", agentDir, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	if err := os.Chdir(agentDir); err != nil {
		return err
	}
	if err := mount(agentDir, agentDir, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	return mount("", agentDir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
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
	modules, _ := filepath.Glob("/modules/*") // The pattern is well formed.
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
	// With discard, deleting a file frees its space in the host's store.
	if err := mount(rootDevice, "/root", "ext4", 0, "discard"); err != nil {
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

func superviseAgent() {
	for ; ; time.Sleep(100 * time.Millisecond) {
		agent, err := os.StartProcess("/proc/self/exe", []string{"coppice-guest", agentArg},
			&os.ProcAttr{Files: []*os.File{nil, nil, os.Stderr}})
		if err != nil {
			log.Print(err)
			continue
		}
		for ended := 0; ended != agent.Pid; {
			ended, _ = unix.Wait4(-1, nil, 0, nil) // Only a signal can make it fail.
		}
		_ = agent.Release()
	}
}

// halt ends every command, and leaves the root disk clean.
func halt() error {
	signalAll(unix.SIGTERM)
	if !awaitCgroup("populated 0", 2*time.Second) {
		signalAll(unix.SIGKILL)
		awaitCgroup("populated 0", 5*time.Second)
	}
	unix.Sync()
	err := syncDisks()
	// If this fails, the next boot replays ext4's journal.
	_ = unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_RDONLY, "")
	return err
}

// signalAll signals every process but process 1 and the caller.
func signalAll(s unix.Signal) { _ = unix.Kill(-1, s) }

// syncDisks makes what has been written to the root disk and to the workspaces durable.
func syncDisks() error { return errors.Join(syncRoot(), syncWorkspaces()) }

// syncRoot calls syncfs on the root disk. Unlike sync, that reports a failed write.
func syncRoot() error {
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.Syncfs(int(root.Fd()))
}
