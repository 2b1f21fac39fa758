package main

import (
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/bufpool"
)

// relay passes connections on to an address, and delays the bytes that go each way.
type relay struct {
	net.Listener
	sent, received atomic.Int64 // as its clients see them
}

func startRelay(address string, delay time.Duration) *relay {
	r := &relay{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
	go func() {
		for {
			near, err := r.Accept()
			if err != nil {
				return
			}
			if far, err := net.Dial("tcp", address); err != nil {
				_ = near.Close()
			} else {
				go copyDelayed(near, far, delay, &r.received)
				go copyDelayed(far, near, delay, &r.sent)
			}
		}
	}()
	return r
}

func (r *relay) stop() { _ = r.Close() } // Its connections end with their clients.

func copyDelayed(to, from net.Conn, delay time.Duration, count *atomic.Int64) {
	type packet struct {
		bytes []byte
		due   time.Time
	}
	packets := make(chan packet, 256)
	defer close(packets)
	go func() {
		defer to.Close()
		for p := range packets {
			for time.Until(p.due) > 0 { // Go's own timers are too coarse.
				_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(time.Until(p.due)))), nil)
			}
			_, _ = to.Write(p.bytes) // If this fails, the other direction ends both.
			bufpool.Put(p.bytes)
		}
	}()
	for {
		buf := bufpool.Get(256 << 10)
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		count.Add(int64(n))
		packets <- packet{buf[:n], time.Now().Add(delay)}
	}
}

// dialEcho returns a connection through a relay to a server that reads pieces of one size, and answers each with a
// byte.
func dialEcho(delay time.Duration, size int64) (conn net.Conn, stop func()) {
	server := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() {
		conn, err := server.Accept()
		for buf := make([]byte, 1<<20); err == nil; {
			for left := size; left > 0 && err == nil; left -= int64(len(buf)) {
				_, err = io.ReadFull(conn, buf[:min(left, int64(len(buf)))])
			}
			if err == nil {
				_, err = conn.Write(buf[:1])
			}
		}
	}()
	through := startRelay(server.Addr().String(), delay)
	conn = must(net.Dial("tcp", through.Addr().String()))
	return conn, func() { _, _, _ = conn.Close(), through.Close(), server.Close() }
}

// plainCopy returns a function that sends so many bytes through a relay, and waits until they have arrived.
func plainCopy(delay time.Duration, size int64) (send func(int), stop func()) {
	conn, stop := dialEcho(delay, size)
	piece := make([]byte, min(size, 1<<20))
	return func(int) {
		for range size / int64(len(piece)) {
			must(conn.Write(piece))
		}
		must(conn.Read(piece[:1]))
	}, stop
}
