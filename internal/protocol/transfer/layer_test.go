package transfer

import (
	"archive/tar"
	"bytes"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// layerOf makes an archive of entries with the forms "dir/", "file=content", "symlink->target" and "link=>file".
func layerOf(t *testing.T, entries string) *bytes.Buffer {
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for entry := range strings.FieldsSeq(entries) {
		name, content, _ := strings.Cut(entry, "=")
		h := &tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))}
		if name, target, ok := strings.Cut(entry, "->"); ok {
			h = &tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
		} else if name, target, ok := strings.Cut(entry, "=>"); ok {
			h = &tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target}
		}
		require.NoError(t, w.WriteHeader(h))
		_, err := w.Write([]byte(content)[:h.Size])
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return &layer
}

func newTree(t *testing.T) *Tree {
	tree, err := NewTree()
	require.NoError(t, err)
	t.Cleanup(tree.Close)
	return tree
}

// flatten applies layers, which are separated by "|", and lists the result in the forms of layerOf.
func flatten(t *testing.T, layers string) (string, error) {
	tree := newTree(t)
	for layer := range strings.SplitSeq(layers, "|") {
		if err := tree.AddLayer(layerOf(t, layer)); err != nil {
			return "", err
		}
	}
	var listing bytes.Buffer
	err := tree.Walk(func(name, first string, n *Node) error {
		switch {
		case name == ".":
		case name != first:
			listing.WriteString(" " + name + "=>" + first)
		case n.Type() == syscall.S_IFDIR:
			listing.WriteString(" " + name + "/")
		case n.Type() == syscall.S_IFLNK:
			listing.WriteString(" " + name + "->" + string(n.Attrs.GetTarget()))
		default:
			listing.WriteString(" " + name + "=")
		}
		if name != first {
			return nil
		}
		return tree.ReadData(n, func(data io.Reader, _, _ int64) error {
			_, err := listing.ReadFrom(data)
			return err
		})
	})
	return strings.TrimSpace(listing.String()), err
}

func TestLayersAreAppliedByTheRulesOfImages(t *testing.T) {
	for name, c := range map[string]struct{ layers, want string }{
		"a file is replaced":               {"a=1 b=2 | a=3", "a=3 b=2"},
		"directories are merged":           {"d/ d/a=1 | d/ d/b=2", "d/ d/a=1 d/b=2"},
		"a whiteout removes a file":        {"a=1 b=2 | .wh.a", "b=2"},
		"a whiteout removes a tree":        {"d/e/a=1 | .wh.d", ""},
		"a whiteout of nothing":            {"a=1 | .wh.b d/.wh.c a/.wh.d", "a=1"},
		"a whiteout's data is dropped":     {"a=1 | b=2 .wh.a=junk c=3", "b=2 c=3"},
		"a whiteout spares its own layer":  {"a=1 d/b=2 | a=3 d/c=4 .wh.a .wh.d", "a=3 d/ d/c=4"},
		"a later layer brings a name back": {"d/a=1 | .wh.d | d/b=2", "d/ d/b=2"},
		"an opaque directory":              {"d/a=1 e=2 | d/ d/.wh..wh..opq d/b=3", "d/ d/b=3 e=2"},
		"an opaque marker that comes last": {"d/e/a=1 d/b=2 | d/e/c=3 d/.wh..wh..opq", "d/ d/e/ d/e/c=3"},
		"an opaque root":                   {"a=1 | .wh..wh..opq b=2", "b=2"},
		"a file replaces a tree":           {"d/a=1 | d=2", "d=2"},
		"a directory replaces a link":      {"e/a=1 d->e | d/ d/b=2", "d/ d/b=2 e/ e/a=1"},
		"a whiteout follows no link":       {"d/a=1 e/a=2 | d->e d/.wh.a", "d->e e/ e/a=2"},
		"a link is replaced, not followed": {"a=1 b->a | b=2", "a=1 b=2"},
		"a hard link to a lower layer":     {"a=1 | b=>a", "a=1 b=>a"},
		"a hard link outlives its target":  {"a=1 b=>a c=>a | .wh.a", "b=1 c=>b"},
		"a hard link keeps the old file":   {"a=1 b=>a | a=2", "a=2 b=1"},
		"absolute paths":                   {"/ /d/a=1 /d/b=>/d/a", "d/ d/a=1 d/b=>d/a"},
		"a path through a link":            {"u/lib/ lib->u/lib | lib/a=1", "lib->u/lib u/ u/lib/ u/lib/a=1"},
		"a link stays inside the root":     {"d/l->../../.. | d/l/a=1", "a=1 d/ d/l->../../.."},
		"an absolute link":                 {"d/l->/e | d/l/a=1", "d/ d/l->/e e/ e/a=1"},
		"the files of AUFS":                {".wh..wh.plnk/ .wh..wh.plnk/1=x .wh..wh.aufs a=1", "a=1"},
	} {
		got, err := flatten(t, c.layers)
		require.NoError(t, err, name)
		require.Equal(t, c.want, got, name)
	}
}

func TestBadLayersAreRefused(t *testing.T) {
	for layers, message := range map[string]string{
		"../a=1":                   "leads outside",
		"/../a=1":                  "leads outside",
		"a=>../etc/passwd":         "leads outside",
		"d/ d/.wh...":              "names no entry",
		"a=>absent":                "not a file that comes before it",
		"d/ a=>d":                  "not a file that comes before it",
		"a=>/":                     "not a file that comes before it",
		"a=1 | a/b=2":              "not a directory",
		".=1":                      "not a directory",
		"a->b b->a | a/c=1":        "loop of symbolic links",
		strings.Repeat("n", 256):   "too long",
		strings.Repeat("d/", 3000): "too long",
	} {
		_, err := flatten(t, layers)
		require.ErrorContains(t, err, message, "%.50s", layers)
	}
}

func TestALayerNeedsNoEndMarkerButMustHaveAllItsData(t *testing.T) {
	layer := layerOf(t, "a=12345").Bytes()
	require.NoError(t, newTree(t).AddLayer(bytes.NewReader(layer[:tarBlockSize+5])))
	require.ErrorContains(t, newTree(t).AddLayer(bytes.NewReader(layer[:tarBlockSize+4])), "cut short")
}

func TestAPlainArchiveInATreeHasNoWhiteoutsAndFollowsNoLinks(t *testing.T) {
	tree := newTree(t)
	require.NoError(t, tree.Add(FromTar(layerOf(t, "a=1 .wh.a"))))
	require.Equal(t, []string{".wh.a", "a"}, tree.Root.Names())
	require.ErrorContains(t, tree.Add(FromTar(layerOf(t, "d/ l->d l/a=1"))), "symbolic link")
	require.ErrorContains(t, tree.Add(FromTar(layerOf(t, "/a=1"))), "leads outside")
}
