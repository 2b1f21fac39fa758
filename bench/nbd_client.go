package main

import (
	"context"
	bin "encoding/binary"
	"fmt"
	"io"
	"net"

	"github.com/coppicefs/coppice/internal/socket"
)

// nbdClient is the least that times one request at a time.
type nbdClient struct {
	net.Conn
	request []byte
}

func dialNBD(dataDir, export string) *nbdClient {
	const fixedNewstyleNoZeroes, optExportName = 3, 1
	c := &nbdClient{must(socket.Dial(context.Background(), dataDir, socket.NBD)), make([]byte, 28+block)}
	must(io.CopyN(io.Discard, c, 18))
	hello := append(bin.BigEndian.AppendUint32(nil, fixedNewstyleNoZeroes), "IHAVEOPT"...)
	hello = bin.BigEndian.AppendUint32(bin.BigEndian.AppendUint32(hello, optExportName), uint32(len(export)))
	must(c.Write(append(hello, export...)))
	must(io.CopyN(io.Discard, c, 10))
	return c
}

const cmdWrite, cmdFlush, flagFUA = 1, 3, 1 << 16

func (c *nbdClient) writeThrough(offset int64) { c.call(cmdWrite|flagFUA, offset, block) }

func (c *nbdClient) writeAndFlush(offset int64) {
	c.call(cmdWrite, offset, block)
	c.call(cmdFlush, 0, 0)
}

func (c *nbdClient) call(command uint32, offset int64, length uint32) {
	const magic = 0x25609513
	head := bin.BigEndian.AppendUint32(bin.BigEndian.AppendUint32(c.request[:0], magic), command)
	head = bin.BigEndian.AppendUint64(bin.BigEndian.AppendUint64(head, 0), uint64(offset))
	must(c.Write(bin.BigEndian.AppendUint32(head, length)[:28+length]))
	var reply [16]byte
	must(io.ReadFull(c, reply[:]))
	if errno := bin.BigEndian.Uint32(reply[4:]); errno != 0 {
		check(fmt.Errorf("an NBD request failed with error %d", errno))
	}
}
