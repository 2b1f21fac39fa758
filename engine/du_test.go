package engine

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSpaceIsExactlyWhatAPurgeFrees(t *testing.T) {
	SkipBulkWork(t)
	for seed := range uint64(20) {
		r, f, ctx := rand.New(rand.NewPCG(seed, 3)), newFixture(t), t.Context()
		disks := []string{"d0"}
		require.NoError(t, f.create("d0").Close())
		for step := 1; step < 40; step++ {
			disk := disks[r.IntN(len(disks))]
			switch r.IntN(6) {
			case 0:
				f.checkpoint(fmt.Sprint(disk, "@s", step))
			case 1:
				disks = append(disks, fmt.Sprint("d", step))
				must(f.Branch(ctx, Ref{Disk: disk}, disks[len(disks)-1]))
			default:
				s, name := f.files(disk), fmt.Sprint("f", r.IntN(3))
				if _, err := s.Resolve(name); err != nil {
					save(s, name, noise(1, 1000))
				}
				file := must(s.Open(must(s.Resolve(name)).Ino, true))
				must(file.WriteAt([]byte(noise(byte(step), r.IntN(200_000))), r.Int64N(100_000)))
				require.NoError(t, s.Close())
			}
		}
		for range 6 {
			spaces := must(f.Space(ctx, SpaceOptions{}))
			if len(spaces) == 0 {
				break
			}
			chosen := spaces[r.IntN(len(spaces))]
			require.False(t, chosen.Partial)
			before := f.liveBytes()
			require.NoError(t, f.Remove(ctx, chosen.Ref, RemoveOptions{Purge: true}))
			require.Equal(t, before-f.liveBytes(), chosen.Exclusive, "seed %d, %s", seed, chosen.Ref)
		}
	}
}

func TestAnOpenExportDoesNotHideADisksSpace(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	save(f.create("a"), "file", noise(1, mebibyte))
	frozen := must(f.OpenFiles(ctx, Ref{Disk: "a"}, OpenOptions{Frozen: true}))
	defer frozen.Close()
	require.GreaterOrEqual(t, must(f.Space(ctx, SpaceOptions{Disk: "a"}))[0].Exclusive, int64(mebibyte))
}
