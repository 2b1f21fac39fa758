package main

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// openTerminal returns both ends of a new pseudo-terminal. Reads of the master can have deadlines.
func openTerminal(size guest.Size, owner uint32) (master, slave *os.File, err error) {
	if master, err = os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0); err != nil {
		return nil, nil, err
	}
	var number int
	err = withDescriptor(master, func(fd int) (err error) {
		if number, err = unix.IoctlGetInt(fd, unix.TIOCGPTN); err != nil {
			return err
		}
		return unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0)
	})
	path := fmt.Sprint("/dev/pts/", number)
	if err == nil {
		err = resizeTerminal(master, size)
	}
	if err == nil {
		err = os.Chown(path, int(owner), -1)
	}
	if err == nil {
		slave, err = os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
	}
	if err != nil {
		_ = master.Close()
		return nil, nil, err
	}
	return master, slave, nil
}

func resizeTerminal(master *os.File, size guest.Size) error {
	return withDescriptor(master, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}
