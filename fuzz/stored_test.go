//go:build fuzz

package fuzz

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/coppicefs/coppice/engine"
)

// decoder fuzzes one of the engine's decoders, which must accept each seed, never panic, and call
// whatever it refuses damaged or newer.
func decoder(f *testing.F, name string, seeds ...string) {
	for _, seed := range seeds {
		if err := engine.Decoders[name]([]byte(seed)); err != nil {
			f.Fatalf("the seed %q is refused: %v", seed, err)
		}
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, b []byte) { requireKnown(t, engine.Decoders[name](b)) })
}

func requireKnown(t *testing.T, err error) {
	if err != nil && !errors.Is(err, engine.ErrDamaged) && !errors.Is(err, engine.ErrNewerFormat) {
		t.Fatalf("an unexpected kind of error: %v", err)
	}
}

const (
	noInode = "\x00\x00\x00\x00\x00\x00\x00\x00"
	rootKey = "\x00\x00\x00\x00\x00\x00\x00\x01"
	// putRoot is an edit that adds an empty root directory.
	putRoot = "\x01\x09" + rootKey + "\x01" + "\x18\x01\xed\x83\x01\x00\x00\x02\x00\x00\x00\x00\x00\x00" +
		"\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" + "\x00"
)

func FuzzStoreFile(f *testing.F) {
	decoder(f, "store", `{"version":1,"journal":7,"segment_size":4096,"start":0,"checksum":2259527441}`)
}

func FuzzTreeNode(f *testing.F) {
	decoder(f, "node",
		"\x01\x00\x02"+"\x00\x02ab\x01v\x00"+"\x01\x01c\x00\x09\x07\x02\x10",  // a leaf
		"\x01\x01\x02"+"\x00\x00\x05\x09\x07\x02\x10"+"\x00\x01m\x00\x08\x00") // an interior node
}

func FuzzCounts(f *testing.F) { decoder(f, "counts", "\x00\x10\x01\x02\x04\x80\x20\x03\x05") }

func FuzzNodeCount(f *testing.F) { decoder(f, "count", "\x90\x01\x02\x02") }

func FuzzOwnerFile(f *testing.F) {
	decoder(f, "owner", "version 1\nTOKEN"+strings.Repeat("\n", 17)+"s3://bucket\n")
}

func FuzzHead(f *testing.F) {
	decoder(f, "head", "\x08\x01\x12\x0c\x08\x01\x1a\x01o\x2a\x05\x0a\x01m\x10\x09")
}

func FuzzManifest(f *testing.F) {
	decoder(f, "manifest",
		"\x08\x01\x32\x06\x08\x01\x12\x02\x08\x01\x3a\x01\x02\x42\x09\x0a\x05\x0a\x01p\x10\x09\x28\x01")
}

func FuzzPackFooter(f *testing.F) { decoder(f, "footer", "\x01\x01\x02\x07\x10\x05\x00\x0c\x05") }

// FuzzFrame appends a correct checksum, or nothing would get past it.
func FuzzFrame(f *testing.F) {
	f.Add([]byte("plain\x00\x01"))
	f.Add([]byte("\x28\xb5\x2f\xfd\x20\x01\x09\x00\x00z\x01\x01"))
	f.Fuzz(func(t *testing.T, b []byte) {
		table := crc32.MakeTable(crc32.Castagnoli)
		sum := crc32.Update(crc32.Checksum([]byte("HEAD"), table), table, b)
		requireKnown(t, engine.Decoders["frame"](binary.LittleEndian.AppendUint32(bytes.Clone(b), sum)))
	})
}

func FuzzCommitRecord(f *testing.F) {
	decoder(f, "commit", "\x08\x01\x1a\x02\x18\x05\x2a\x06\x08\x01\x12\x02\x08\x01\x32\x01\x02")
}

func FuzzOpRecord(f *testing.F) {
	decoder(f, "op",
		"\x08\x01\x12\x0d\x0a\x09\x08\x03\x12\x01c\x18\x02\x60\x01\x10\x02\x1a\x01\x02", // a checkpoint, then a remove
		"\x08\x01\x22\x29\x08\x02\x12\x25"+putRoot,
		"\x08\x01\x42\x0a\x08\x02\x12\x02\x08\x01\x18\x01\x20\x05") // a session begins, and opens a file
}

// FuzzItems covers lists of edits, and the inodes, directory entries, extents, versions and uploads in them.
func FuzzItems(f *testing.F) {
	f.Add([]byte(putRoot + "\x01\x0a" + rootKey + "\x05a\x03\x02\x08\x03\x00"))
	f.Add([]byte(putRoot + "\x01\x11" + rootKey + "\x06" + rootKey + "\x04\x02\x08\x01a\x00"))
	f.Add([]byte(putRoot + "\x01\x11" + rootKey + "\x07" + rootKey + "\x00\x03\x01\x00"))
	f.Add([]byte(putRoot + "\x01\x13" + noInode + "\x0bk\x00" + rootKey + "\x03\x00\x01\x02\x00"))
	f.Add([]byte(putRoot + "\x01\x13" + noInode + "\x0dk\x00" + rootKey + "\x00\x00"))
	decoder(f, "items", putRoot, putRoot+"\x02\x01a\x01z")
}

func FuzzReplicaFile(f *testing.F) {
	f.Add([]byte("\x08\x01\x1a\x01a\x32\x04\x0a\x02\x08\x01"))
	f.Fuzz(func(t *testing.T, state []byte) {
		slot := append(binary.LittleEndian.AppendUint32(nil, uint32(len(state))), state...)
		slot = append(binary.LittleEndian.AppendUint32(nil, crc32.ChecksumIEEE(slot)), slot...)
		requireKnown(t, engine.Decoders["replica"](append(slot, make([]byte, 16<<10)...)))
	})
}

func FuzzMembersChange(f *testing.F) {
	decoder(f, "members", "\x12\x04\x08\x03\x10\x07\x1a\x05\x0a\x03\x12\x01a")
}

func fragment(flags byte, payload string) string {
	return "\x00\x00\x00\x00\x01\x00\x00\x00" + string([]byte{byte(len(payload)), 0, flags, 1}) + payload
}

// withChecksums corrects the checksums of all fragments but one, or no input would get past them.
func withChecksums(b []byte, spare uint) []byte {
	b = bytes.Clone(b[:min(len(b), 1<<16)])
	place, index := 0, uint(0)
	for block := range slices.Chunk(b, 4096) {
		for at := 0; at+12 < len(block); index++ {
			end := min(len(block), at+12+int(binary.LittleEndian.Uint16(block[at+8:])))
			if index != spare {
				sum := crc32.Update(uint32(place+at), crc32.MakeTable(crc32.Castagnoli), block[at+4:end])
				binary.LittleEndian.PutUint32(block[at:], sum)
			}
			at = end
		}
		place += len(block)
	}
	return b
}

func FuzzJournal(f *testing.F) {
	f.Add([]byte(fragment(0xc1, "data")+fragment(0x82, "\x00o")+fragment(0x42, "p")+fragment(0xc4, "\x01\x2b")),
		uint(99))
	f.Fuzz(func(t *testing.T, b []byte, spare uint) {
		requireKnown(t, engine.Decoders["journal"](withChecksums(b, spare)))
	})
}

// FuzzPeerPacket covers a message of Raft's, and the batches that come with it.
func FuzzPeerPacket(f *testing.F) {
	decode := func(message, batches []byte, spare uint) error {
		batches = withChecksums(batches, spare)
		header := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(len(message))),
			uint64(len(batches)))
		return engine.Decoders["packet"](slices.Concat(header, make([]byte, 8), message, batches))
	}
	appendAfterOne := []byte("\x08\x03\x28\x01\x30\x01")
	batches := []byte(fragment(0xc1, "data") + fragment(0xc5, "\x00\x02\x01") + fragment(0xc5, "\x00\x03\x01note"))
	if err := decode(appendAfterOne, batches, 99); err != nil {
		f.Fatalf("the seed is refused: %v", err)
	}
	f.Add(appendAfterOne, batches, uint(99))
	f.Fuzz(func(t *testing.T, message, batches []byte, spare uint) {
		requireKnown(t, decode(message, batches, spare))
	})
}
