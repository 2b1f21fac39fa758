package main

import (
	bin "encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/host/kernel"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// plainQEMU is a sandbox's guest with no Coppice: on a file, and saved by QEMU's own migration.
type plainQEMU struct {
	cmd     *exec.Cmd
	monitor *net.UnixConn
	replies *json.Decoder
	agent   string
}

// startQEMU returns once the guest runs, from a saved state if one is given.
func (r *run) startQEMU(state *os.File) *plainQEMU {
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	near, far := os.NewFile(uintptr(pair[0]), ""), os.NewFile(uintptr(pair[1]), "")
	defer near.Close()
	defer far.Close()
	q := &plainQEMU{monitor: must(net.FileConn(near)).(*net.UnixConn), agent: must(launch.FreeAddress())}
	q.replies = json.NewDecoder(q.monitor)
	q.cmd = exec.CommandContext(r.ctx, "qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "null",
		"-no-reboot",
		"-machine", "q35,sata=off,smbus=off,smm=off,vmport=off", "-accel", accelerator(),
		"-cpu", "max", "-m", fmt.Sprint(scaled(guestMiB)),
		"-chardev", "socket,id=qmp,fd=3", "-mon", "chardev=qmp,mode=control",
		"-netdev", "user,id=net,ipv6=off,restrict=on,net=198.18.0.0/24,host=198.18.0.1,hostfwd=tcp:"+q.agent+
			"-198.18.0.2:1023",
		"-device", "virtio-net-pci,netdev=net,romfile=", "-drive", "format=raw,if=virtio,file="+r.path("root.img"),
		"-kernel", guestFile("vmlinuz"), "-initrd", guestFile("initrd"), "-append", "console=ttyS0 quiet panic=-1")
	q.cmd.ExtraFiles = []*os.File{far}
	if state != nil {
		q.cmd.Args, q.cmd.ExtraFiles = append(q.cmd.Args, "-incoming", "fd:4"), append(q.cmd.ExtraFiles, state)
	}
	q.cmd.Stderr, q.cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(q.cmd.Start())
	q.call("qmp_capabilities", "{}")
	for q.call("query-status", "{}") == "inmigrate" {
		time.Sleep(time.Millisecond)
	}
	q.call("cont", "{}")
	return q
}

// accelerator returns the QEMU accelerator that a sandbox would get.
func accelerator() string {
	if kernel.CheckKVM() == nil {
		return "kvm"
	}
	return "tcg"
}

// call runs a QMP command, and returns the status in the reply, if it has one.
func (q *plainQEMU) call(command, arguments string, rights ...byte) string {
	_, _, err := q.monitor.WriteMsgUnix(fmt.Appendf(nil, `{"execute": %q, "arguments": %s}`, command, arguments),
		rights, nil)
	check(err)
	for {
		var reply struct {
			Return *struct{ Status string }
			Error  any
		}
		check(q.replies.Decode(&reply))
		if reply.Error != nil || reply.Return != nil && reply.Return.Status == "failed" {
			check(fmt.Errorf("%s failed: %v", command, reply.Error))
		} else if reply.Return != nil {
			return reply.Return.Status
		}
	}
}

// save writes the VM's state to a file and ends the VM, as a pause does.
func (q *plainQEMU) save(to *os.File) {
	q.call("migrate-set-parameters", `{"max-bandwidth": 1099511627776}`)
	q.call("getfd", `{"fdname": "state"}`, unix.UnixRights(int(to.Fd()))...)
	q.call("stop", "{}")
	q.call("migrate", `{"uri": "fd:state"}`)
	for q.call("query-migrate", "{}") != "completed" {
		time.Sleep(time.Millisecond)
	}
	q.kill()
}

func (q *plainQEMU) kill() {
	kill(q.cmd)
	_ = q.monitor.Close()
}

// run has the guest's agent run a script, as soon as it listens.
func (q *plainQEMU) run(script string) {
	request := must(
		json.Marshal(map[string]any{"run": map[string]any{"id": "bench", "args": []string{"sh", "-c", script}}}))
	frame := append(bin.BigEndian.AppendUint32([]byte{'q'}, uint32(len(request))), request...)
	for deadline := time.Now().Add(3 * time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		conn := must(net.Dial("tcp", q.agent))
		_, _ = conn.Write(frame)
		var heads [10]byte // These are the headers of the "started" and "result" frames.
		_, err := io.ReadFull(conn, heads[:])
		check(conn.Close())
		if err == nil && heads[5] == 'r' {
			return
		}
	}
	check(fmt.Errorf("the guest did not run %q", script))
}
