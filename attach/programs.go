package attach

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// script prepares a shell script, which no signal meant for this process's group will reach.
func script(text string, args ...string) *exec.Cmd {
	cmd := exec.Command("/bin/sh", append([]string{"-c", text, "sh"}, args...)...)
	cmd.Env = []string{"LC_ALL=C", "PATH=" + cmp.Or(os.Getenv("PATH"), "/usr/bin:/bin") + ":/usr/sbin:/sbin"}
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	return cmd
}

// run runs a program, and returns its output. If the program fails, the error includes its standard error.
func run(program string, args ...string) (string, error) {
	const notFound = 127
	output, err := script(`exec "$@"`, append([]string{program}, args...)...).Output()
	exit, ok := errors.AsType[*exec.ExitError](err)
	if ok && exit.ExitCode() == notFound {
		return "", fmt.Errorf("%s is missing; attaching needs the programs of util-linux and coreutils, and ext4 "+
			"those of e2fsprogs", program)
	}
	if ok {
		return "", fmt.Errorf("%s failed: %s", program, strings.Join(strings.Fields(string(exit.Stderr)), " "))
	}
	return string(bytes.TrimSpace(output)), err
}
