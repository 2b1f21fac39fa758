// Hold does to a file what busybox cannot. Its arguments are an action and the file:
//
//	lock   waits for a flock and for a lock on a range, says so, and keeps them
//	close  takes the lock on the range, closes another descriptor of the file, says so, and keeps the first
//	test   prints whether another process has each of those
//	map    writes through a shared mapping, and keeps that
package main

import (
	"fmt"
	"log"
	"os"
	"syscall"
	"time"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	fd, err := syscall.Open(os.Args[2], syscall.O_RDWR, 0)
	check(err)
	span := &syscall.Flock_t{Type: syscall.F_WRLCK, Start: 10, Len: 10}
	switch os.Args[1] {
	case "test":
		check(syscall.FcntlFlock(uintptr(fd), syscall.F_GETLK, span))
		fmt.Println(syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB) != nil, span.Type != syscall.F_UNLCK)
		return
	case "lock":
		check(syscall.Flock(fd, syscall.LOCK_EX))
		check(syscall.FcntlFlock(uintptr(fd), syscall.F_SETLKW, span))
	case "close":
		check(syscall.FcntlFlock(uintptr(fd), syscall.F_SETLK, span))
		other, err := syscall.Open(os.Args[2], syscall.O_RDONLY, 0)
		check(err)
		check(syscall.Close(other))
	case "map":
		const size = 16 << 20
		check(syscall.Ftruncate(fd, size))
		pages, err := syscall.Mmap(fd, 0, size, syscall.PROT_WRITE, syscall.MAP_SHARED)
		check(err)
		for i := 0; i < size; i += os.Getpagesize() {
			pages[i] = 'x'
		}
	}
	fmt.Println("held")
	time.Sleep(time.Hour)
}
