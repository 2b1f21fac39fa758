package main

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// The floor is the least time that a replicated sync could take. It is measured with three processes that do nothing
// else. One takes a block from its client and sends it to the other two. Each overwrites a block of a file and calls
// fdatasync. The first answers once it has synced, and one of the others has too.

var floorFile = flag.String("floor", "",
	"run as one process of the floor, on this file; its followers' addresses come after")

const floorBlocks = 1024

func (r *run) startFloor() (replicate func(int), stop func()) {
	var processes []*exec.Cmd
	var addresses []string
	for i := range 3 {
		cmd := exec.CommandContext(r.ctx, must(os.Executable()), "-floor", r.path(fmt.Sprint("floor", i)))
		if i == 2 {
			cmd.Args = append(cmd.Args, addresses...)
		}
		out := must(cmd.StdoutPipe())
		check(cmd.Start())
		processes = append(processes, cmd)
		addresses = append(addresses, strings.TrimSpace(must(bufio.NewReader(out).ReadString('\n'))))
	}
	leader, page := must(net.Dial("unix", addresses[2])), make([]byte, block)
	return func(int) {
			must(leader.Write(page))
			must(leader.Read(page[:1]))
		}, func() {
			for _, cmd := range processes {
				kill(cmd)
			}
		}
}

func serveFloor() {
	file, page := must(os.Create(*floorFile)), make([]byte, block)
	for range floorBlocks {
		must(file.Write(page))
	}
	check(file.Sync())
	network, address := "tcp", "127.0.0.1:0"
	var followers []net.Conn
	stored := make(chan int64, floorBlocks)
	for _, follower := range flag.Args() {
		conn := must(net.Dial("tcp", follower))
		followers, network, address = append(followers, conn), "unix", *floorFile+".sock"
		go func() {
			for n, answer := int64(0), make([]byte, 1); ; n++ {
				if _, err := conn.Read(answer); err != nil {
					return
				}
				stored <- n
			}
		}()
	}
	l := must(net.Listen(network, address))
	fmt.Println(l.Addr())
	client := must(l.Accept())
	for n := int64(0); ; n++ {
		if _, err := io.ReadFull(client, page); err != nil {
			return
		}
		for _, follower := range followers {
			must(follower.Write(page))
		}
		must(file.WriteAt(page, n%floorBlocks*block))
		check(syscall.Fdatasync(int(file.Fd())))
		for len(followers) > 0 && <-stored < n {
			continue // Skip the slower follower's answer to an earlier block.
		}
		must(client.Write(page[:1]))
	}
}
