package nbd

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/protocol/nbdwire"
)

// Each queue holds writes that overlap, that cut the same extent, that are small or empty, and that are refused.
func TestQueuedWritesTakeEffectInOrderAndEachGetsItsOwnReply(t *testing.T) {
	const region = 1 << 20
	c, rng := connect(t, serve(t), "a"), rand.New(rand.NewPCG(1, 0))
	want := bytes.Repeat([]byte{0xff}, region)
	require.Zero(t, c.do(nbdwire.Request{Command: nbdwire.CmdWrite, Length: region}, want))
	for range 40 {
		var queue []byte
		refused := map[uint64]bool{}
		for cookie := range uint64(24) {
			length := []int{0, 512, 4096, 4096, 4096, 4096, 5000, 8192}[rng.IntN(8)]
			r := nbdwire.Request{
				Command: nbdwire.CmdWrite, Cookie: cookie, Length: uint32(length),
				Offset: rng.Uint64N(region>>rng.IntN(6) - 8192),
			}
			data := bytes.Repeat([]byte{byte(rng.Uint32())}, length)
			refused[cookie] = rng.IntN(20) == 0
			if refused[cookie] {
				r.Offset += diskSize + 1
			} else {
				copy(want[r.Offset:], data)
			}
			queue = append(append(queue, encode(r)...), data...)
		}
		c.send(queue)
		for cookie := range uint64(24) {
			reply := c.serveWrite(16)
			require.Equal(t, cookie, be.Uint64(reply[8:]))
			require.Equal(t, refused[cookie], be.Uint32(reply[4:]) != 0)
		}
		require.True(t, bytes.Equal(want, c.read(0, region)))
	}
}

func TestEveryQueuedWriteToACheckpointIsRefused(t *testing.T) {
	c := connect(t, serve(t), "a@c")
	write := append(encode(nbdwire.Request{Command: nbdwire.CmdWrite, Length: 4096}), make([]byte, 4096)...)
	c.send(bytes.Repeat(write, 3))
	for range 3 {
		require.NotZero(t, be.Uint32(c.serveWrite(16)[4:]))
	}
}
