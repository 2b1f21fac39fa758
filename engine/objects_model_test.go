package engine

import (
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func oneOf[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

// growTree makes files whose names sort on both sides of a slash, and returns their keys.
func growTree(rng *rand.Rand, s *Files, dir Ino, base string) (keys []string) {
	names := []string{"a", "a b", "a-", "a.b", "a.b.c", "a0", "ab", "b", "é", "\x01"}
	made := rng.Perm(len(names))[:rng.IntN(len(names)-2*strings.Count(base, "/"))]
	for _, i := range made {
		switch kind := rng.IntN(7); {
		case kind < 3 && strings.Count(base, "/") < 3:
			keys = append(
				keys,
				growTree(rng, s, must(s.Make(dir, names[i], Spec{Mode: syscall.S_IFDIR})).Ino, base+names[i]+"/")...)
		case kind == 3:
			must(s.Make(dir, names[i], Spec{Mode: syscall.S_IFLNK, Target: "a"}))
		default:
			must(s.Make(dir, names[i], Spec{}))
			keys = append(keys, base+names[i])
		}
	}
	if len(made) == 0 && dir != Root {
		return []string{base}
	}
	return keys
}

// plainListing is S3's rule, applied to every key.
func plainListing(keys []string, opts ListOptions) (entries []string) {
	for _, key := range keys {
		rest, found := strings.CutPrefix(key, opts.Prefix)
		if before, _, cut := strings.Cut(rest, opts.Delimiter); cut && opts.Delimiter != "" {
			key = opts.Prefix + before + opts.Delimiter
		}
		if found && key > opts.After {
			entries = append(entries, key)
		}
	}
	slices.Sort(entries)
	return slices.Compact(entries)
}

func TestPagedListingsOfRandomTreesAreInOrderOfKey(t *testing.T) {
	f := newFixture(t)
	for seed := range uint64(30) {
		rng, name := rand.New(rand.NewPCG(seed, 0)), fmt.Sprint("d", seed)
		keys := growTree(rng, f.create(name), Root, "")
		o, partOfAKey := f.objects(name), func() string {
			key := oneOf(rng, append(keys, "")...)
			return oneOf(rng, "", key, key[:rng.IntN(len(key)+1)])
		}
		for range 40 {
			opts := ListOptions{
				Prefix: partOfAKey(), After: partOfAKey(),
				Delimiter: oneOf(rng, "", "/", "/", ".", "a", "b/"), Limit: 1 + rng.IntN(6),
			}
			var got []string
			list := oneOf(rng, o.List, o.ListVersions)
			for next := &opts; next != nil; {
				page := must(list(*next))
				entries := page.Prefixes
				for _, object := range page.Objects {
					entries = append(entries, object.Key)
				}
				require.True(t, len(entries) == opts.Limit || page.Next == nil && len(entries) < opts.Limit)
				got, next = append(got, slices.Sorted(slices.Values(entries))...), page.Next
			}
			require.Equal(t, plainListing(keys, opts), got, "seed %d, %+v", seed, opts)
		}
	}
}

type modelVersion struct {
	id, content string
	marker      bool
	versioned   bool // a mount made it after versioning was first turned on
}

// modelKey is a key's kept versions, newest first, and the one that a mount has made since, if it has.
type modelKey struct {
	kept []modelVersion
	live *modelVersion
}

func (k *modelKey) versions() []modelVersion {
	if k.live != nil && k.live.marker && (len(k.kept) == 0 || k.kept[0].marker) {
		k.live = nil
	}
	if k.live == nil {
		return k.kept
	} else if len(k.kept) == 0 && !k.live.versioned {
		k.live.id = NullVersion
	}
	return append([]modelVersion{*k.live}, k.kept...)
}

func (k *modelKey) remove(id string) {
	if k.live != nil && k.live.id == id {
		k.live = nil
	}
	k.kept = slices.DeleteFunc(k.kept, func(v modelVersion) bool { return v.id == id })
}

func (k *modelKey) add(v modelVersion, versioning Versioning) {
	if k.kept, k.live = k.versions(), nil; versioning == VersioningOff {
		k.kept, k.live = nil, &v
		return
	} else if versioning == VersioningSuspended {
		k.remove(NullVersion)
	}
	k.kept = append([]modelVersion{v}, k.kept...)
}

func TestRandomPutsDeletesAndWritesLeaveTheVersionsOfTheModel(t *testing.T) {
	for seed := range *seeds / 4 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			runVersions(newFixture(t, remote), rand.New(rand.NewPCG(seed, 0)))
		})
	}
}

func runVersions(f *fixture, rng *rand.Rand) {
	t, keys, model := f.t, []string{"a", "d.e", "d/e"}, map[string]*modelKey{"a": {}, "d.e": {}, "d/e": {}}
	s, o := f.create("a"), f.objects("a")
	dir := must(s.Make(Root, "d", Spec{Mode: syscall.S_IFDIR})).Ino
	must(s.Make(dir, "not empty", Spec{Mode: syscall.S_IFIFO}))
	require.NoError(t, s.Sync())
	for step := range 100 {
		key, content := oneOf(rng, keys...), noise(byte(step), oneOf(rng, 0, 10, 5000, 70_000, 140_000))
		k, versioning := model[key], o.Settings().Versioning
		switch choice := rng.IntN(20); {
		case choice < 5:
			k.add(modelVersion{id: must(putObject(o, key, content)).Version, content: content}, versioning)
		case choice < 7:
			k.add(modelVersion{id: must(o.Delete(Deletion{Key: key}))[0].Version, marker: true}, versioning)
		case choice < 11 && len(k.versions()) > 0:
			id := oneOf(rng, k.versions()...).id
			require.NoError(t, deleteObject(o, Deletion{Key: key, Version: id}))
			k.remove(id)
		case choice < 14:
			file := put(s, key, content+"!")
			must(file.SetAttr(AttrChange{Size: new(int64(len(content) + 1))}))
			require.NoError(t, file.Sync())
			require.NoError(t, file.Close())
			k.live = &modelVersion{content: content + "!", versioned: versioning != VersioningOff}
		case choice < 16:
			if s.Unlink(must(s.Resolve(path.Dir(key))).Ino, path.Base(key)) == nil {
				require.NoError(t, s.Sync())
				k.live = &modelVersion{marker: true}
			}
		case choice < 18:
			require.NoError(t, o.SetVersioning(t.Context(), rng.IntN(3) > 0))
		case choice == 18:
			f.makeCold()
			f.gc()
		default:
			f.crash()
			s, o = f.files("a"), f.objects("a")
		}
		requireVersions(t, s, o, key, k, 1+rng.IntN(4))
	}
	f.mustFlush()
	f = f.beside(takeOver)
	s, o = f.files("a"), f.objects("a")
	for _, key := range keys {
		requireVersions(t, s, o, key, model[key], 1000)
		for len(model[key].versions()) > 0 {
			oldest := model[key].versions()[len(model[key].versions())-1].id
			require.NoError(t, deleteObject(o, Deletion{Key: key, Version: oldest}))
			model[key].remove(oldest)
			requireVersions(t, s, o, key, model[key], 1000)
		}
	}
	require.Less(t, f.liveBytes(), int64(4000), "nothing outlives its last version")
}

// requireVersions also tells the model the id of a version that a mount made.
func requireVersions(t *testing.T, s *Files, o *Objects, key string, k *modelKey, pageSize int) {
	var listed []Object
	for next := (&ListOptions{Prefix: key, Limit: pageSize}); next != nil; {
		page := must(o.ListVersions(*next))
		listed, next = append(listed, page.Objects...), page.Next
	}
	require.Len(t, listed, len(k.versions()))
	if k.live != nil && (len(k.kept) > 0 || k.live.versioned) {
		require.NotEqual(t, NullVersion, listed[0].Version)
		k.live.id = listed[0].Version
	}
	for i, want := range k.versions() {
		got := listed[i]
		require.Equal(t, []any{want.id, want.marker, i == 0}, []any{got.Version, got.DeleteMarker, got.Latest})
		require.True(t, want.marker || want.content == getObject(o, key, want.id))
	}
	if versions := k.versions(); len(versions) == 0 || versions[0].marker {
		require.ErrorIs(t, second(s.Resolve(key)), ErrNotFound)
	} else {
		require.True(t, versions[0].content == get(s, key))
	}
}
