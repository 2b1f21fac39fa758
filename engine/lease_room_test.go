package engine_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/protocol/wire"
)

// The clients are bare ones, since the simulated clock stands still while a real one's senders wait for each other.
func TestWritesThatWaitShareOneBudgetAndKeepTheirLeases(t *testing.T) {
	const clients, budget = 12, 128
	simulate(t, func(t *testing.T, h *host) {
		ino := must(h.local().Make(engine.Root, "file", engine.Spec{Mode: 0o644})).Ino
		var taken, written atomic.Int64
		h.StallWriters()
		for range clients {
			conn := must((&mount{h: h}).dial(t.Context()))
			in, out, at := wire.NewReader(
				conn,
				wire.MaxReply,
			), wire.NewWriter(
				conn,
			), &wire.Place{
				Ino:    uint64(ino),
				Handle: 1,
			}
			go func() {
				for reply := (&wire.Reply{}); ; {
					if _, err := in.Next(reply); err != nil {
						return
					} else if reply.GetStep() != nil && reply.GetError() == nil {
						written.Add(1)
					}
				}
			}()
			for _, r := range []*wire.Request{
				{Op: wire.Op_OP_HELLO, Hello: &wire.Hello{Ref: "a", Lease: remote.NewLease()}},
				{Op: wire.Op_OP_REPLAYED}, {Op: wire.Op_OP_RESUMED}, {Op: wire.Op_OP_OPEN, At: at, Writable: true},
			} {
				require.NoError(t, out.Send(r, nil))
				synctest.Wait()
			}
			go func() {
				for n := range uint64(engine.MaxAwaited) {
					if out.Send(
						&wire.Request{Op: wire.Op_OP_WRITE, At: at, Step: &wire.Step{Sequence: n + 1}},
						make([]byte, wire.MaxPayload),
					) == nil {
						taken.Add(1)
					}
				}
				for out.Send(&wire.Request{Op: wire.Op_OP_RENEW}, nil) == nil {
					time.Sleep(time.Second)
				}
			}()
		}
		time.Sleep(3 * engine.LeaseTime)
		require.Greater(t, taken.Load(), int64(budget))
		require.LessOrEqual(t, taken.Load(), int64(budget+clients))
		require.Zero(t, written.Load())

		require.NoError(t, h.Maintain())
		synctest.Wait()
		require.EqualValues(t, clients*engine.MaxAwaited, written.Load())
		h.cut()
		time.Sleep(time.Second)
	})
}

func TestTheMemoryBudgetLimitsRemoteSessions(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.LimitLeases(128)
		for range engine.MinMemory >> 20 {
			h.mount()
		}
		_, err := h.tryMount("", remote.Options{})
		require.ErrorContains(t, err, "at most 128 remote mounts and attachments")
		require.NoError(t, h.mounts[0].Close())
		synctest.Wait()
		h.mount()
	})
}

func TestATenantWithManySessionsLeavesRoomForOthers(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.LimitLeases(128)
		tokenOf := func(tenant string) string {
			must(h.CreateTenant(t.Context(), tenant, engine.TenantOptions{}))
			inside := must(h.In(tenant))
			must(inside.Create(t.Context(), "a", engine.CreateOptions{}))
			_, secret, err := inside.CreateToken(t.Context(), engine.TokenOptions{})
			require.NoError(t, err)
			return secret
		}
		many, few := tokenOf("many"), tokenOf("few")
		away := must(h.tryMount(many, remote.Options{Patience: 2 * engine.LeaseTime}))
		f := away.create("f", "")
		away.apart.Store(true)
		time.Sleep(engine.LeaseTime + 2*time.Second)
		for range 112 {
			must(h.tryMount(many, remote.Options{}))
		}
		_, err := h.tryMount(many, remote.Options{})
		require.ErrorContains(t, err, "this tenant has 112")
		must(h.tryMount(few, remote.Options{}))

		away.apart.Store(false)
		require.ErrorContains(t, f.Write([]byte("back"), 0, engine.WriteOptions{}), "this tenant has 112")
		for _, m := range h.mounts[1:3] {
			require.NoError(t, m.Close())
		}
		time.Sleep(time.Second)
		require.NoError(t, f.Sync())
		must(h.tryMount(many, remote.Options{Exclusive: true, Force: true}))
	})
}
