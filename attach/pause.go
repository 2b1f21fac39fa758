package attach

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"
)

// longestFreeze bounds a freeze whose server is alive, but stuck.
const longestFreeze = 10 * time.Second

// freezeScript freezes the file system of descriptor 3 until its input ends, as it does if this process dies. It writes
// most of the cache back first, so that writers wait only for the rest.
const freezeScript = `trap '' HUP INT PIPE TERM
root=/proc/self/fd/3
sync -f $root && fsfreeze --freeze $root || exit
echo; read -r _
fsfreeze --unfreeze $root`

// pause gives the disk all that has been written to the device, and keeps a mount of ours clean until resume is called.
func (a *Attachment) pause() (resume func(), err error) {
	a.deviceMu.Lock()
	thaw := func() {}
	if a.isDone() || !a.folder.owns(a.device) {
		err = errors.New("its device has gone")
	} else if root := a.ext4.openRoot(); root != nil {
		thaw, err = a.freeze(root)
	} else {
		err = a.device.writeBack()
	}
	if err != nil {
		a.deviceMu.Unlock()
		return nil, err
	}
	return func() {
		defer a.deviceMu.Unlock()
		thaw()
	}, nil
}

// openRoot opens the root directory of the device's file system. It returns nil unless one of the device's mount points
// leads there. A path could come to lead to the host's own file system, which must never be frozen.
func (d device) openRoot() *os.File {
	for _, m := range d.mounts() {
		root, err := os.OpenFile(m.Mountpoint, os.O_RDONLY|syscall.O_DIRECTORY, 0)
		if err != nil {
			continue
		}
		if info, err := root.Stat(); err == nil && info.Sys().(*syscall.Stat_t).Dev == d.id() {
			return root
		}
		_ = root.Close()
	}
	return nil
}

func (a *Attachment) freeze(root *os.File) (thaw func(), err error) {
	var said strings.Builder
	cmd := script(freezeScript)
	cmd.ExtraFiles, cmd.Stderr = []*os.File{root}, &said
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	err = cmp.Or(inputErr, outputErr)
	if err == nil {
		err = cmd.Start()
	}
	_ = root.Close()
	if err != nil {
		return nil, err
	}
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		_ = cmd.Wait()
		if strings.Contains(said.String(), "busy") { // The user has frozen it, and will thaw it.
			return func() {}, nil
		}
		return nil, fmt.Errorf("its ext4 cannot be frozen: %s", strings.TrimSpace(said.String()))
	}
	overdue := time.AfterFunc(longestFreeze, func() { _ = input.Close() })
	return func() {
		overdue.Stop()
		_ = input.Close()
		if cmd.Wait() != nil && !a.ext4.thaw() {
			a.opts.Log.Warn("the thaw failed", "dir", a.opts.Dir, "error", said.String())
		}
	}, nil
}

// thaw ends a freeze that nobody else will end. It reports whether there was one.
func (d device) thaw() bool {
	root := d.openRoot()
	if root == nil {
		return false
	}
	defer root.Close()
	cmd := script("fsfreeze --unfreeze /proc/self/fd/3")
	cmd.ExtraFiles = []*os.File{root}
	return cmd.Run() == nil
}
