package push_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/engine/internal/push"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func open(t *testing.T) *engine.Engine {
	e := must(engine.Open(t.TempDir(), engine.Options{}))
	t.Cleanup(func() { require.NoError(t, e.Close()) })
	return e
}

type connection struct {
	io.Reader
	io.Writer
	io.Closer
}

// recordPush returns the frames of an honest push of a small disk with some history.
func recordPush(t *testing.T) []*push.Frame {
	e, ctx, ref := open(t), t.Context(), engine.Ref{Disk: "a"}
	must(e.Create(ctx, "a", engine.CreateOptions{Labels: engine.Labels{"team": "red"}}))
	s := must(e.OpenFiles(ctx, ref, engine.OpenOptions{}))
	dir := must(s.Make(engine.Root, "dir", engine.Spec{Mode: 0o40755}))
	f, _, err := s.Create(dir.Ino, "file", engine.Spec{Mode: 0o644})
	require.NoError(t, err)
	must(f.WriteAt(make([]byte, 9000), 0))
	require.NoError(t, s.SetXattr(dir.Ino, "user.long", make([]byte, 600), 0))
	must(e.Checkpoint(ctx, "a", engine.CheckpointOptions{Name: "v1"}))
	must(f.WriteAt([]byte("changed"), 4000))
	require.NoError(t, s.Rename(dir.Ino, "file", engine.Root, "moved", 0))

	near, far := net.Pipe()
	receiver, stream, received := open(t), &bytes.Buffer{}, make(chan error)
	go func() { received <- receiver.Receive(ctx, far) }()
	must(e.Push(ctx, ref, connection{near, io.MultiWriter(stream, near), near}, engine.PushOptions{}))
	require.NoError(t, <-received)
	return push.DecodeStream(stream.Bytes())
}

func replay(t *testing.T, a *engine.Access, frames []*push.Frame) error {
	stream := &bytes.Buffer{}
	push.EncodeStream(stream, frames)
	return a.Receive(t.Context(), connection{stream, io.Discard, io.NopCloser(nil)})
}

// forge changes one field of one frame, or drops or repeats a frame.
func forge(honest []*push.Frame, r *rand.Rand) (frames []*push.Frame) {
	type field struct {
		message protoreflect.Message
		protoreflect.FieldDescriptor
	}
	var fields []field
	for _, f := range honest {
		f = proto.CloneOf(f)
		frames = append(frames, f)
		_ = protorange.Options{Stable: true}.Range(f.ProtoReflect(), func(p protopath.Values) error {
			if step := p.Index(-1).Step; step.Kind() == protopath.FieldAccessStep {
				fields = append(fields, field{p.Index(-2).Value.Message(), step.FieldDescriptor()})
			}
			return nil
		}, nil)
	}
	f, i := fields[r.IntN(len(fields))], r.IntN(len(frames))
	numbers := []int64{-1, 1, 2, 3, 5, 4096, 1 << 62}
	switch number := numbers[r.IntN(len(numbers))]; {
	case r.IntN(20) == 0:
		return slices.Insert(frames, r.IntN(len(frames)), frames[i])
	case r.IntN(20) == 0:
		return slices.Delete(frames, i, i+1)
	case f.IsList() || r.IntN(6) == 0:
		f.message.Clear(f.FieldDescriptor)
	case f.Kind() == protoreflect.BytesKind:
		b := f.message.Get(f.FieldDescriptor).Bytes()
		b[r.IntN(len(b))] = []byte{0, 1, 2, '/', '.', 0xff}[r.IntN(6)]
	case f.Kind() == protoreflect.StringKind:
		texts := []string{"../x", "v1", strings.Repeat("x", 5000)}
		f.message.Set(f.FieldDescriptor, protoreflect.ValueOf(texts[r.IntN(len(texts))]))
	case f.Kind() == protoreflect.Int64Kind:
		f.message.Set(f.FieldDescriptor, protoreflect.ValueOf(number))
	case f.Kind() == protoreflect.Uint64Kind:
		f.message.Set(f.FieldDescriptor, protoreflect.ValueOf(uint64(number)))
	case f.Kind() == protoreflect.EnumKind:
		f.message.Set(f.FieldDescriptor, protoreflect.ValueOf(protoreflect.EnumNumber(r.IntN(7))))
	default:
		f.message.Clear(f.FieldDescriptor)
	}
	return frames
}

func TestAForgedStreamGivesASoundDiskOrNone(t *testing.T) {
	honest, e, ctx := recordPush(t), open(t), t.Context()
	require.NoError(t, replay(t, e.Access, honest))
	const seeds = 300
	refused := 0
	for seed := range uint64(seeds) {
		name := fmt.Sprint("tenant", seed)
		must(e.CreateTenant(ctx, name, engine.TenantOptions{}))
		a := must(e.In(name))
		err := replay(t, a, forge(honest, rand.New(rand.NewPCG(seed, 0))))
		disks := must(a.Disks(ctx))
		if err != nil {
			refused++
			require.Empty(t, disks, "seed %d", seed)
			continue
		}
		require.Len(t, disks, 1, "seed %d", seed)
		for _, c := range must(a.Checkpoints(ctx, "")) { // The check below audits only disks.
			must(a.Branch(ctx, c.Ref, "of-"+c.Ref.Checkpoint))
		}
	}
	require.Greater(t, refused, seeds/2)
	require.Empty(t, must(e.Check(ctx, engine.CheckOptions{})).Damage)
}

func TestAStreamOfALaterReleaseIsRefusedByName(t *testing.T) {
	err := replay(t, open(t).Access, []*push.Frame{{Version: 2}})
	require.ErrorIs(t, err, engine.ErrNewerFormat)
	require.ErrorContains(t, err, "upgrade")
}
