// Churn keeps rewriting a region of its memory, and checks each page before it does. For each line that is written to
// the FIFO that is its first argument, it checks every page, and writes the outcome to the FIFO that is its second.
package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"syscall"
	"time"
)

const (
	pageSize = 4096
	pages    = 3072
	// The first pages are rewritten many times between two pauses, the next only now and then, and the rest never.
	hotPages, rewrittenPages = 32, 2048
)

type region struct {
	data     []byte
	versions [pages]uint64
	// rewrites is the sum of the versions. It shows a page that has gone back in time together with its version.
	rewrites uint64
	// fault describes the first page that was wrong.
	fault string
}

// fill writes one version of a page. Every fourth is zeros, which stored memory keeps as a hole.
func fill(page []byte, index int, version uint64) {
	if (uint64(index)+version)%4 == 0 {
		clear(page)
		return
	}
	for at := 0; at < pageSize; at += 8 {
		binary.BigEndian.PutUint64(page[at:], uint64(index)<<48|uint64(at)<<32|version)
	}
}

func (r *region) page(index int) []byte { return r.data[index*pageSize:][:pageSize] }

func (r *region) check(index int) {
	var want [pageSize]byte
	fill(want[:], index, r.versions[index])
	got := r.page(index)
	if r.fault != "" || bytes.Equal(got, want[:]) {
		return
	}
	at := 0
	for bytes.Equal(got[at:at+8], want[at:at+8]) {
		at += 8
	}
	r.fault = fmt.Sprintf("page %d has %x at offset %d, and should have %x", index, got[at:at+8], at, want[at:at+8])
}

func (r *region) rewrite(index int) {
	r.check(index)
	r.versions[index]++
	r.rewrites++
	fill(r.page(index), index, r.versions[index])
}

func (r *region) checkAll() string {
	var sum uint64
	for index, version := range r.versions {
		r.check(index)
		sum += version
	}
	switch {
	case r.fault != "":
		return r.fault
	case sum != r.rewrites:
		return fmt.Sprintf("the pages show %d rewrites, and there have been %d", sum, r.rewrites)
	}
	return fmt.Sprint("intact ", r.rewrites)
}

func main() {
	data, err := syscall.Mmap(-1, 0, pages*pageSize, syscall.PROT_READ|syscall.PROT_WRITE,
		syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		log.Fatal(err)
	}
	r := &region{data: data}
	for index := range pages {
		fill(r.page(index), index, 0)
	}
	questions, err := os.OpenFile(os.Args[1], os.O_RDWR, 0)
	if err != nil {
		log.Fatal(err)
	}
	for {
		for range 4 {
			r.rewrite(rand.IntN(hotPages))
			r.rewrite(rand.IntN(rewrittenPages))
		}
		if err := questions.SetReadDeadline(time.Now().Add(20 * time.Millisecond)); err != nil {
			log.Fatal(err)
		}
		if n, _ := questions.Read(make([]byte, 64)); n == 0 {
			continue
		}
		if err := os.WriteFile(os.Args[2], []byte(r.checkAll()+"\n"), 0); err != nil {
			log.Fatal(err)
		}
	}
}
