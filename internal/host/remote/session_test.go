package remote

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/protocol/wire"
	"github.com/coppicefs/coppice/vfs"
)

func write(file vfs.File, data string) error { return file.Write([]byte(data), 0, vfs.WriteOptions{}) }

func TestOnlyWhatACrashLostIsReplayedAndBeforeAnyNewRequest(t *testing.T) {
	withSession(t, func(t *testing.T, server *scriptedServer, fs vfs.FileSystem, file vfs.File) {
		require.NoError(t, write(file, "synced"))
		require.NoError(t, file.Sync())
		buffer := []byte("one") // The kernel's buffer is used again as soon as a write returns.
		require.NoError(t, file.Write(buffer, 0, vfs.WriteOptions{}))
		copy(buffer, "two")
		require.NoError(t, file.Write(buffer, 0, vfs.WriteOptions{}))
		clear(buffer)

		server.crash()
		_, err := fs.Stat(fileIno)
		require.NoError(t, err)
		require.Equal(t, []string{"synced", "one", "two"}, server.disk())
		require.Equal(t, []wire.Op{
			wire.Op_OP_HELLO, wire.Op_OP_WRITE, wire.Op_OP_WRITE, wire.Op_OP_REPLAYED,
			wire.Op_OP_REOPEN, wire.Op_OP_RESUMED, wire.Op_OP_STAT,
		}, server.requests())
	})
}

func TestAChangeWhoseReplyWasLostIsMadeExactlyOnce(t *testing.T) {
	for name, survives := range map[string]bool{"the server kept it": true, "the server lost it": false} {
		t.Run(name, func(t *testing.T) {
			withSession(t, func(t *testing.T, server *scriptedServer, _ vfs.FileSystem, file vfs.File) {
				server.tamperOnce(wire.Op_OP_WRITE, func(*wire.Reply) bool { return false })
				written := make(chan error)
				go func() { written <- write(file, "once") }()
				synctest.Wait()
				if survives {
					server.change(func() { server.durable = 1 })
				}
				server.crash()
				require.NoError(t, <-written)
				require.Equal(t, []string{"once"}, server.disk())
			})
		})
	}
}

func TestASessionFailsForGoodRatherThanHideALoss(t *testing.T) {
	for message, loseAWrite := range map[string]func(*scriptedServer){
		"restored from an older state": func(server *scriptedServer) {
			server.change(func() { server.durable = 0 })
		},
		"had a different outcome": func(server *scriptedServer) {
			server.tamperOnce(wire.Op_OP_WRITE, func(reply *wire.Reply) bool {
				reply.Count++
				return true
			})
		},
		"cannot be made again": func(server *scriptedServer) {
			server.tamperOnce(wire.Op_OP_WRITE, func(reply *wire.Reply) bool {
				reply.Error = wire.NewError(vfs.ErrStale)
				return true
			})
		},
	} {
		t.Run(message, func(t *testing.T) {
			withSession(t, func(t *testing.T, server *scriptedServer, fs vfs.FileSystem, file vfs.File) {
				require.NoError(t, write(file, "synced"))
				require.NoError(t, file.Sync())
				require.NoError(t, write(file, "not synced"))
				loseAWrite(server)
				server.crash()
				for _, err := range []error{file.Sync(), write(file, "later"), fs.Close()} {
					require.ErrorContains(t, err, "may have lost its last changes")
					require.ErrorContains(t, err, message)
					require.NotErrorIs(t, err, vfs.ErrStale, "a stale session is one that lost nothing")
				}
			})
		})
	}
}

func TestAFailedSyncKeepsTheBacklog(t *testing.T) {
	withSession(t, func(t *testing.T, server *scriptedServer, _ vfs.FileSystem, file vfs.File) {
		require.NoError(t, write(file, "kept"))
		server.tamperOnce(wire.Op_OP_SYNC, func(reply *wire.Reply) bool {
			server.durable, reply.Error = 0, wire.NewError(vfs.ErrNoSpace)
			return true
		})
		require.ErrorIs(t, file.Sync(), vfs.ErrNoSpace)
		server.crash()
		require.NoError(t, file.Sync())
		require.Equal(t, []string{"kept"}, server.disk())
	})
}

func TestChangesThatNobodySyncsBecomeDurableByThemselves(t *testing.T) {
	withSession(t, func(t *testing.T, server *scriptedServer, _ vfs.FileSystem, file vfs.File) {
		require.NoError(t, write(file, "idle"))
		time.Sleep(2 * syncDelay)
		synctest.Wait()
		require.Zero(t, backlogs.Load())
		server.change(func() { server.down = true })
		server.crash()
		require.Equal(t, []string{"idle"}, server.disk())
	})
}

func TestAServerThatBreaksTheProtocolOrFallsSilentIsDialledAgain(t *testing.T) {
	for name, misbehave := range map[string]func(*scriptedServer){
		"a reply to no request": func(server *scriptedServer) {
			server.tamperOnce(wire.Op_OP_STAT, func(reply *wire.Reply) bool {
				reply.Id += 1000
				return true
			})
		},
		"silence": func(server *scriptedServer) {
			server.change(func() {
				server.tamper = func(*wire.Request, *wire.Reply) bool { return len(server.conns) > 1 }
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			withSession(t, func(t *testing.T, server *scriptedServer, fs vfs.FileSystem, _ vfs.File) {
				misbehave(server)
				attr, err := fs.Stat(fileIno)
				require.NoError(t, err)
				require.Equal(t, fileIno, attr.Ino)
				require.Equal(t, 2, server.connections())
			})
		})
	}
}

func TestTheKernelsCacheIsDroppedOnlyWhenTheLeaseIsNotRenewed(t *testing.T) {
	withSession(t, func(t *testing.T, server *scriptedServer, fs vfs.FileSystem, _ vfs.File) {
		_, err := fs.Lookup(vfs.Root, "name")
		require.NoError(t, err)
		time.Sleep(3 * vfs.CacheLease)
		require.Empty(t, server.droppedNotices())

		server.change(func() { server.down = true })
		server.crash()
		time.Sleep(vfs.CacheLease)
		require.ElementsMatch(t, []vfs.Notice{{Ino: vfs.Root}, {Ino: vfs.Root, Name: "name"}, {Ino: fileIno}},
			server.droppedNotices())
	})
}

func TestADeviceFailsForGoodAtAFailedWriteAndGivesUpItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &scriptedServer{}
		device, err := OpenDevice(
			t.Context(),
			server.dial,
			Options{Ref: vfs.Ref{Disk: "a"}, Patience: time.Minute},
			server,
		)
		require.NoError(t, err)
		defer func() { _ = device.Close() }()
		image, err := device.Open(fileIno, true)
		require.NoError(t, err)
		server.tamperOnce(wire.Op_OP_WRITE, func(reply *wire.Reply) bool {
			reply.Step, reply.Error = nil, wire.NewError(vfs.ErrTooLarge)
			return true
		})
		require.ErrorIs(t, write(image, "refused"), vfs.ErrTooLarge)
		require.Error(t, image.Sync(), "a flush succeeded over a lost write")
		require.True(t, slices.Contains(server.requests(), wire.Op_OP_ABANDON))
	})
}
