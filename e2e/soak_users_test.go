//go:build e2e && soak

package e2e

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

const slotSize = 256 << 10

// A user keeps numbered slots on one surface. It tries each write until that is acknowledged, so it knows what every
// slot must hold.
type user struct {
	name     string
	versions []int // by slot
	// whole is set if a slot has no length of its own.
	whole bool
	write func(slot int, data []byte) error
	read  func(slot int) ([]byte, error)

	writes, reads, failures int
}

// lostError is a failure that must not be retried.
type lostError struct{ error }

// persist repeats try until it succeeds, or the cluster has had ample time to recover.
func persist(ctx context.Context, try func() error) error {
	for began := time.Now(); ; time.Sleep(200 * time.Millisecond) {
		err := try()
		if err == nil || errors.As(err, &lostError{}) || time.Since(began) > 3*time.Minute || ctx.Err() != nil {
			return err
		}
	}
}

func (u *user) persist(try func() error) error {
	return persist(context.Background(), func() error {
		err := try()
		if err != nil {
			u.failures++
		}
		return err
	})
}

func (u *user) content(slot int) []byte {
	source := rand.NewChaCha8(sha256.Sum256(fmt.Appendln(nil, u.name, slot, u.versions[slot])))
	data := make([]byte, slotSize)
	if !u.whole {
		data = data[:1+source.Uint64()%slotSize]
	}
	_, _ = source.Read(data)
	return data
}

func (u *user) work(ctx context.Context) error {
	random := rand.New(rand.NewPCG(*soakSeed, uint64(len(u.name))))
	for pace := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-pace {
		slot := random.IntN(len(u.versions))
		u.versions[slot]++
		if err := u.persist(func() error { return u.write(slot, u.content(slot)) }); err != nil {
			return fmt.Errorf("write slot %d: %w", slot, err)
		}
		if err := u.verify(random.IntN(len(u.versions))); err != nil {
			return err
		}
		u.writes++
	}
	return nil
}

func (u *user) verify(slot int) error {
	if u.versions[slot] == 0 {
		return nil
	}
	u.reads++
	return u.persist(func() error {
		got, err := u.read(slot)
		if err == nil && !bytes.Equal(got, u.content(slot)) {
			return lostError{
				fmt.Errorf("slot %d has %d bytes that are not its version %d", slot, len(got), u.versions[slot]),
			}
		}
		return err
	})
}

func (u *user) verifyAll(ctx context.Context) (err error) {
	for slot := 0; slot < len(u.versions) && err == nil; slot++ {
		err = cmp.Or(u.verify(slot), ctx.Err())
	}
	return err
}

var soakMounts = []string{"files", "device", "view"}

func (s *soak) mountAll() {
	s.sh(`export COPPICE_SERVER=%s COPPICE_TOKEN=%s; coppice mount files files; coppice mount device device --fs ext4
		unset COPPICE_SERVER COPPICE_TOKEN; coppice mount view view`, s.servers, s.token)
}

func (s *soak) unmountAll() {
	for _, dir := range soakMounts {
		s.sh("coppice unmount %s", dir)
	}
}

func (s *soak) users() []*user {
	s.sh(`for disk in files objects trunk; do coppice create $disk; done; coppice create block --block 1G
		coppice create device --block 1G
		coppice create view --link 's3://bucket/linked?endpoint=%s'`, s.proxy.URL)
	s.t.Cleanup(func() {
		for _, dir := range soakMounts {
			s.sh("! grep -q \" $PWD/%[1]s \" /proc/mounts || coppice unmount --force %[1]s || :", dir)
		}
	})
	s.mountAll()
	users := []*user{s.overNBD(), s.overS3(), s.onBranches()}
	for _, dir := range soakMounts {
		users = append(users, inFolder(dir, s.path(dir)))
	}
	for _, u := range users {
		u.versions = make([]int, 200)
	}
	return users
}

// inFolder returns a user that replaces files as a careful program does. A mount outlasts every fault here, so only a
// wait for the bucket may fail.
func inFolder(name, dir string) *user {
	excuse := func(err error) error {
		if err == nil || errors.Is(err, syscall.EIO) || errors.Is(err, syscall.ENOSPC) {
			return err
		}
		return lostError{err}
	}
	open := func(name string, flags int, use func(*os.File) error) error {
		f, err := os.OpenFile(filepath.Join(dir, name), flags, 0o644)
		if err != nil {
			return err
		}
		return errors.Join(use(f), f.Close())
	}
	return &user{name: name,
		write: func(slot int, data []byte) error {
			err := open("next", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, func(f *os.File) error {
				_, err := f.Write(data)
				return cmp.Or(err, f.Sync())
			})
			if err == nil {
				err = os.Rename(filepath.Join(dir, "next"), filepath.Join(dir, fmt.Sprint(slot)))
			}
			return excuse(cmp.Or(err, open(".", os.O_RDONLY, (*os.File).Sync)))
		},
		read: func(slot int) (data []byte, err error) {
			err = open(fmt.Sprint(slot), os.O_RDONLY, func(f *os.File) error {
				_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
				data, err = io.ReadAll(f)
				return err
			})
			return data, excuse(err)
		},
	}
}

// overNBD returns a user that writes over NBD, and goes on to the next node whenever its connection fails.
func (s *soak) overNBD() *user {
	var conn *launch.NBDClient
	var dialled int
	call := func(request func() error) (err error) {
		if conn == nil {
			dialled++
			if conn, err = launch.DialNBD(s.t.Context(), s.path(founders[dialled%3]), "block"); err != nil {
				return err
			}
		}
		if err = request(); err != nil {
			_, conn = conn.Close(), nil
		}
		return err
	}
	return &user{name: "NBD", whole: true,
		write: func(slot int, data []byte) error {
			return call(func() error { return conn.WriteAndFlush(data, int64(slot)*slotSize) })
		},
		read: func(slot int) ([]byte, error) {
			data := make([]byte, slotSize)
			return data, call(func() error { return conn.Fill(data, int64(slot)*slotSize) })
		},
	}
}

func (s *soak) overS3() *user {
	var calls int
	accessKey, secretKey := engine.KeyPair(s.token)
	next := func() *s3.Client {
		calls++
		return launch.S3Client("http://"+s.s3[founders[calls%3]], accessKey, secretKey, http.DefaultClient)
	}
	return &user{name: "S3",
		write: func(slot int, data []byte) error {
			_, err := next().PutObject(s.t.Context(), &s3.PutObjectInput{
				Bucket: new("objects"), Key: new(fmt.Sprint(slot)), Body: bytes.NewReader(data),
			})
			return err
		},
		read: func(slot int) ([]byte, error) {
			object, err := next().GetObject(s.t.Context(),
				&s3.GetObjectInput{Bucket: new("objects"), Key: new(fmt.Sprint(slot))})
			if errors.As(err, new(*types.NoSuchKey)) {
				return nil, lostError{err}
			}
			if err != nil {
				return nil, err
			}
			defer object.Body.Close()
			return io.ReadAll(object.Body)
		},
	}
}

func calling[Q, A any](ctx context.Context, call func(context.Context, Q) (A, error), request Q) func() error {
	return func() error {
		_, err := call(ctx, request)
		return err
	}
}

// onBranches returns a user that makes each write on a new branch, after another write that it rolls back, and then
// merges the branch. The branches and checkpoints that it leaves expire.
func (s *soak) onBranches() *user {
	var made int
	ctx := s.t.Context()
	put := func(disk string, slot int, data []byte) error {
		stream, err := s.api.WriteFile(ctx)
		if err == nil {
			_ = stream.Send(&coppicev1.WriteFileRequest{Disk: disk, Path: fmt.Append(nil, slot), Data: data, End: true})
			_, err = stream.CloseAndReceive()
		}
		return err
	}
	return &user{name: "branches",
		write: func(slot int, data []byte) error {
			made++
			name := fmt.Sprint("attempt-", made)
			life := durationpb.New(time.Minute)
			for _, step := range []func() error{
				calling(ctx, s.api.CreateCheckpoint,
					&coppicev1.CreateCheckpointRequest{Disk: "trunk", Name: name, Ttl: life}),
				calling(ctx, s.api.CreateBranch,
					&coppicev1.CreateBranchRequest{Source: "trunk@" + name, Name: name, Ttl: life}),
				calling(ctx, s.api.CreateCheckpoint, &coppicev1.CreateCheckpointRequest{Disk: name, Name: "start"}),
				func() error { return put(name, slot+1, []byte("a mistake")) },
				calling(ctx, s.api.Rollback, &coppicev1.RollbackRequest{Ref: name + "@start"}),
				func() error { return put(name, slot, data) },
				calling(ctx, s.api.Merge, &coppicev1.MergeRequest{Source: name, Disk: "trunk"}),
				calling(ctx, s.api.Remove, &coppicev1.RemoveRequest{Ref: name}),
			} {
				if err := step(); err != nil {
					return err
				}
			}
			return nil
		},
		read: func(slot int) (data []byte, err error) {
			stream, err := s.api.ReadFile(ctx, &coppicev1.ReadFileRequest{Ref: "trunk", Path: fmt.Append(nil, slot)})
			if err != nil {
				return nil, err
			}
			defer func() { _ = stream.Close() }()
			for stream.Receive() {
				data = append(data, stream.Msg().GetData()...)
			}
			if connect.CodeOf(stream.Err()) == connect.CodeNotFound {
				return nil, lostError{stream.Err()}
			}
			return data, stream.Err()
		},
	}
}
