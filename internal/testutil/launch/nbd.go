package launch

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/coppicefs/coppice/internal/socket"
)

// NBDClient is a minimal NBD client, which makes one request at a time.
type NBDClient struct {
	net.Conn
	request []byte
}

const cmdRead, cmdWrite, cmdFlush, flagFUA = 0, 1, 3, 1 << 16

// DialNBD opens an export through a server's socket.
func DialNBD(ctx context.Context, dataDir, export string) (*NBDClient, error) {
	const fixedNewstyleNoZeroes, optExportName, greetingSize, answerSize = 3, 1, 18, 10
	conn, err := socket.Dial(ctx, dataDir, socket.NBD)
	if err != nil {
		return nil, err
	}
	hello := append(binary.BigEndian.AppendUint32(nil, fixedNewstyleNoZeroes), "IHAVEOPT"...)
	hello = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(hello, optExportName), uint32(len(export)))
	_, err = conn.Write(append(hello, export...))
	if err == nil {
		_, err = io.CopyN(io.Discard, conn, greetingSize+answerSize)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &NBDClient{Conn: conn}, nil
}

// WriteThrough sends a write with FUA.
func (c *NBDClient) WriteThrough(p []byte, offset int64) error {
	return c.call(cmdWrite|flagFUA, offset, p, nil)
}

// WriteAndFlush sends a write, and then a flush.
func (c *NBDClient) WriteAndFlush(p []byte, offset int64) error {
	if err := c.call(cmdWrite, offset, p, nil); err != nil {
		return err
	}
	return c.call(cmdFlush, 0, nil, nil)
}

// Fill reads all of p.
func (c *NBDClient) Fill(p []byte, offset int64) error { return c.call(cmdRead, offset, nil, p) }

func (c *NBDClient) call(command uint32, offset int64, out, in []byte) error {
	const magic = 0x25609513
	head := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(c.request[:0], magic), command)
	head = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(head, 0), uint64(offset))
	c.request = append(binary.BigEndian.AppendUint32(head, uint32(len(out)+len(in))), out...)
	var reply [16]byte
	if _, err := c.Write(c.request); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, reply[:]); err != nil {
		return err
	}
	if errno := binary.BigEndian.Uint32(reply[4:]); errno != 0 {
		return fmt.Errorf("an NBD request failed with error %d", errno)
	}
	_, err := io.ReadFull(c, in)
	return err
}
