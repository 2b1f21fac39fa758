//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"
)

// imageSite is a server, and a registry on loopback whose password is in the Docker configuration of the site's
// commands. Their scripts have the registry's URL in $R.
type imageSite struct {
	*site
	host string
	// damage, if it is set, changes each large blob that the registry serves.
	damage atomic.Pointer[func([]byte) []byte]
}

func newImageSite(t *testing.T) *imageSite {
	s := &imageSite{site: serving(t)}
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "me" || password != "secret" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		damage := s.damage.Load()
		if damage == nil || !strings.Contains(r.URL.Path, "/blobs/") {
			handler.ServeHTTP(w, r)
			return
		}
		recorded := httptest.NewRecorder()
		handler.ServeHTTP(recorded, r)
		blob := recorded.Body.Bytes()
		if len(blob) > 64<<10 {
			blob = (*damage)(blob)
		}
		_, _ = w.Write(blob)
	}))
	t.Cleanup(server.Close)
	s.host = server.Listener.Addr().String()
	s.sh(`mkdir docker tmp; echo '{"auths": {"%s": {"username": "me", "password": "secret"}}}' > docker/config.json`,
		s.host)
	return s
}

func (s *imageSite) withRegistry(script string) string {
	return fmt.Sprintf("export R=oci://%s DOCKER_CONFIG=$PWD/docker TMPDIR=$PWD/tmp\n%s", s.host, script)
}

func (s *imageSite) pull(script string) string { return s.sh("%s", s.withRegistry(script)) }

func (s *imageSite) push(tag string, image remote.Taggable) {
	login := remote.WithAuth(&authn.Basic{Username: "me", Password: "secret"})
	require.NoError(s.t, remote.Push(must(name.ParseReference(s.host+"/"+tag)), image, login))
}

// imageLayer makes a layer of regular files, from paths and contents.
func imageLayer(files ...string) v1.Layer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for i := 0; i < len(files); i += 2 {
		must(0, w.WriteHeader(&tar.Header{Name: files[i], Mode: 0o644, Size: int64(len(files[i+1]))}))
		must(io.WriteString(w, files[i+1]))
	}
	must(0, w.Close())
	return must(tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(archive.Bytes())), nil
	}))
}

func imageOf(arch string, layers ...v1.Layer) v1.Image {
	config := v1.Config{Env: []string{"A=1"}, User: "user", WorkingDir: "/app", Cmd: []string{"sh"}}
	base := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: arch, Config: config, RootFS: v1.RootFS{Type: "layers"},
	}))
	return must(mutate.AppendLayers(base, layers...))
}

func randomText(n int) string {
	b := make([]byte, n)
	must(rand.Read(b))
	return string(b)
}

// awkwardTree makes the folder "tree", with every kind of file and attribute.
const awkwardTree = `mkdir -p tree/{bin,dev,home/user,many,gone/deep,opaque/sub}; cd tree
	head -c 300K /dev/urandom > bin/su; chmod 4755 bin/su; ln bin/su bin/same; touch bin/ping bin/empty
	python3 -c 'import os
os.setxattr("bin/ping", "security.capability", bytes([1, 0, 0, 2, 0, 32] + [0] * 14))
for name in "user.b", "user.aa", "user.é", "trusted.t": os.setxattr("bin/su", name, b"12345")
os.setxattr("home", "user.empty", b"")
with open("sparse", "wb") as f:
    for i in range(1500): f.seek(i * 8192); f.write(b"x")
    f.truncate(13_000_000)'
	chown 1000:100000 home/user; chmod 2750 home/user; setfacl -m u:1234:rx,d:g:99:rwx home/user
	mknod dev/null c 1 3; mknod dev/large b 259 70000; mkfifo dev/fifo
	ln -s bin/su short; for n in 59 60 1000; do ln -s $(printf "%0${n}d" 0) link$n; done
	touch many/$(printf %0255d 0) many/a-name-of-some-length-{1..500} $'new\nline' gone/deep/file opaque/{old,sub/old}
	touch -d '2100-01-01 00:00:00.123456789' bin/su; touch -d 1960-01-01 bin/empty; cd ..
	`

// describeTree defines a function that prints all that an import must keep of a folder.
const describeTree = `describe() { python3 - "$1" <<-'END'
		import hashlib, os, stat, sys
		os.chdir(sys.argv[1])
		for path in sorted(os.path.join(d, n) for d, dirs, files in os.walk(".") for n in dirs + files):
		    s = os.lstat(path)
		    if path == "./lost+found": continue
		    link = stat.S_ISLNK(s.st_mode) and os.readlink(path)
		    data = stat.S_ISREG(s.st_mode) and hashlib.md5(open(path, "rb").read()).hexdigest()
		    xattrs = link or sorted((n, os.getxattr(path, n)) for n in os.listxattr(path))
		    links = stat.S_ISDIR(s.st_mode) or s.st_nlink
		    print(ascii(path), s.st_mode, s.st_uid, s.st_gid, links, s.st_rdev, s.st_mtime_ns, data, xattrs)
	END
	}
	`

const tarWithAttributes = "tar --format=posix --xattrs --xattrs-include='*' --numeric-owner"

// mountRoot checks the ext4 on a block disk, and mounts a copy of it at the directory of the disk's name.
func (s *site) mountRoot(disk string) (unmount func()) {
	s.sh(`coppice export %s %[1]s.img; e2fsck -fn %[1]s.img; mkdir -p %[1]s`, disk)
	return s.loopMount(disk+".img", disk)
}

func TestATemplateFromARegistryHasItsImagesVariablesUserAndDirectory(t *testing.T) {
	t.Parallel()
	s := newImageSite(t)
	m := s.onQEMU()
	s.sh(`mkdir -p tree/{app,bin,etc}; cp "$(command -v busybox)" tree/bin; ln -s busybox tree/bin/sh
		echo user:x:1000:1000::/app:/bin/sh > tree/etc/passwd; tar -cf layer.tar -C tree .`)
	s.push("app:1", imageOf(runtime.GOARCH, must(tarball.LayerFromFile(s.path("layer.tar")))))
	require.Equal(t, "1 2 1000 /app", m.sh("%s", s.withRegistry(`
		coppice template create app --from $R/app:1 --memory 128M -e B=2 $GUEST > /dev/null
		sb create box --template app; x box 'echo $A $B $(busybox id -u) $PWD'`)))
}

func TestAnImageFromARegistryKeepsEveryAttributeOnBothKindsOfDisk(t *testing.T) {
	need(t, "e2fsck", "resize2fs", "setfacl", "python3")
	s := newImageSite(t)
	s.sh("%s", awkwardTree+tarWithAttributes+` -cf lower.tar -C tree .
		rm -r tree/gone tree/opaque/*; echo new > tree/opaque/new
		mkdir marks; touch marks/.wh.gone; mkdir marks/opaque; touch marks/opaque/.wh..wh..opq
		`+tarWithAttributes+` -cf upper.tar -C tree opaque -C ../marks .wh.gone opaque/.wh..wh..opq`)
	image := imageOf(runtime.GOARCH, must(tarball.LayerFromFile(s.path("lower.tar"))),
		must(tarball.LayerFromFile(s.path("upper.tar"), tarball.WithCompression(compression.ZStd))))
	s.push("app:1", image)

	var created struct{ Image json.RawMessage }
	require.NoError(t, json.Unmarshal([]byte(s.pull("coppice create files --from $R/app:1 --json")), &created))
	require.JSONEq(t, fmt.Sprintf(`{"id": "%s", "platform": "linux/%s", "env": ["A=1"], "user": "user", "dir": "/app",
		"entrypoint": [], "cmd": ["sh"]}`, must(image.ConfigName()), runtime.GOARCH), string(created.Image))
	s.sh("coppice mount files files")
	s.pull("coppice create root --block 300MiB --from $R/app@" + must(image.Digest()).String())
	unmount := s.mountRoot("root")
	want := s.sh("%s describe tree", describeTree)
	require.Equal(t, want, s.sh("%s describe files", describeTree))
	require.Equal(t, want, s.sh("%s describe root", describeTree))

	// The kernel and e2fsprogs can go on from there, into the groups whose bitmaps were never written.
	s.sh(`mkdir root/new{1..50}; touch root/many/more{1..200}; fallocate -l 220M root/large; rm root/sparse`)
	unmount()
	s.sh(`e2fsck -fn root.img; truncate -s 20G root.img; resize2fs -f root.img; e2fsck -fn root.img`)
}

func TestAFolderOrAnArchiveBecomesAnExt4ForAnyUser(t *testing.T) {
	need(t, "e2fsck", "setfacl", "python3", "setpriv")
	s := serving(t)
	s.sh("%s", awkwardTree+tarWithAttributes+` -cf tree.tar -C tree .
		coppice create folder --block 129MiB --from tree
		gzip -1 < tree.tar | coppice create piped --block 1TiB --from -`)
	want := s.sh("%s describe tree", describeTree)
	for _, disk := range []string{"folder", "piped"} {
		unmount := s.mountRoot(disk)
		require.Equal(t, want, s.sh("%s describe %s", describeTree, disk))
		unmount()
	}
	require.Less(t, s.liveBytes(), int64(24<<20), "each disk has 6 MiB of data")
	s.fails("coppice create small --block 8MiB --from tree.tar", "too small for an ext4")
	s.fails("coppice create huge --block 16TiB --from tree.tar", "smaller than 16 TiB")

	// A raw image may hold anything, even an archive.
	s.sh(`cp tree.tar tape.img; coppice create tape --block $(stat -c %%s tape.img) --from tape.img
		coppice export tape again.img; cmp tape.img again.img`)

	s.sh(`mkdir nobody; chown nobody nobody; cd nobody
		as_nobody="setpriv --reuid nobody --regid nogroup --clear-groups coppice --data data"
		$as_nobody serve &> log & trap "kill $!; wait" EXIT
		until $as_nobody ls; do kill -0 $!; sleep 0.1; done
		$as_nobody create root --block 1GiB --from ../tree.tar; $as_nobody export root root.img; e2fsck -fn root.img`)
	defer s.loopMount("nobody/root.img", "folder")()
	require.Equal(t, want, s.sh("%s describe folder", describeTree))
}

func TestTheBaseImageRunsFromAnExt4ThatStoresLittleMoreThanItsFiles(t *testing.T) {
	need(t, "e2fsck")
	base := must(filepath.Abs("../bin/guest/base.tar"))
	s := serving(t)
	s.sh("coppice create root --block 8GiB --from %s", base)
	require.Less(t, s.liveBytes(), must(os.Stat(base)).Size()*115/100)
	defer s.mountRoot("root")()
	require.Equal(t, "1000\n0", s.sh(`unshare --net chroot --userspec user:user root bash -ec \
		'python -c "import os, ssl; print(os.getuid())"; sudo -n id -u; tput -T xterm cols > /dev/null'`))
}

func TestSavedImagesAreUnpackedInEveryForm(t *testing.T) {
	s := newImageSite(t)
	lower := imageLayer("gone", "1", "large", randomText(200<<10))
	native := imageOf(runtime.GOARCH, lower, imageLayer(".wh.gone", "", "arch", "native"))
	other := imageOf("s390x", lower, imageLayer(".wh.gone", "", "arch", "s390x"))
	var index v1.ImageIndex = empty.Index
	for _, image := range []v1.Image{other, native} {
		platform := must(image.ConfigFile()).Platform()
		entry := mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: platform}}
		index = mutate.AppendManifests(index, entry)
	}
	s.push("app:both", index)
	require.NoError(t, must(layout.Write(s.path("layout"), empty.Index)).AppendIndex(index))
	two := must(layout.Write(s.path("two"), empty.Index))
	for tag, image := range map[string]v1.Image{"a": native, "b": imageOf(runtime.GOARCH, lower)} {
		named := layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": tag})
		require.NoError(t, two.AppendImage(image, named))
	}
	require.NoError(t, tarball.WriteToFile(s.path("saved"), must(name.NewTag(s.host+"/app:1")), native))

	s.pull(`tar -cf layout.tar -C layout .; zstd -q layout.tar; gzip -k saved; n=0
		has() { n=$((n + 1)); coppice create d$n "${@:2}"; coppice export d$n out$n
			test "$(ls out$n | xargs) $(cat out$n/arch)" = "arch large $1"; }
		for source in $R/app:both layout layout.tar layout.tar.zst; do
			has native --from $source; has s390x --from $source --platform linux/s390x
		done
		has native --from saved; has native --from saved.gz; has native --from - < saved
		cat saved.gz | has native --from -
		coppice create root --block 64MiB --from saved; coppice export root root.img
		test "$(debugfs -R 'cat arch' root.img)" = native`)

	for script, message := range map[string]string{
		"coppice create bad --from $R/app:both --platform linux/riscv64":         "only for linux/s390x, linux/",
		"coppice create bad --from saved --platform linux/s390x":                 "no image for linux/s390x",
		"coppice create bad --from two":                                          "several images",
		"head -c 100K saved > cut; coppice create bad --from cut":                "cut short",
		"head -c 100K saved.gz | coppice create bad --from -":                    "cut short",
		"sed 's/A=1/A=2/' saved > edited; coppice create bad --from edited":      "does not match its digest",
		"sed -i 's/A=1/A=2/' layout/blobs/*/*; coppice create bad --from layout": "does not match its digest",
	} {
		s.fails(s.withRegistry(script), message)
	}

	// An archive that merely has such names is imported as files.
	s.sh(`mkdir site; echo '{"name": "app"}' | tee site/manifest.json > site/index.json
		tar -cz -C site . | coppice create site --from -; coppice export site copy; diff -r site copy`)
}

func TestImagesStoreTheLayersThatTheyShareOnce(t *testing.T) {
	s := newImageSite(t)
	const mib = 1 << 20
	large, small := randomText(6*mib), randomText(100)
	base := imageLayer("usr/large", large, "usr/small", small)
	s.push("app:a", imageOf(runtime.GOARCH, base, imageLayer("a", randomText(mib))))
	s.push("app:b", imageOf(runtime.GOARCH, base, imageLayer("b", randomText(mib))))
	require.NoError(t, os.WriteFile(s.path("large"), []byte(large), 0o600))
	require.NoError(t, os.WriteFile(s.path("small"), []byte(small), 0o600))
	s.sh("coppice tenant create acme --quota 10MiB")
	s.pull(`export COPPICE_TENANT=acme; coppice create a --from $R/app:a; coppice create b --from $R/app:b`)
	require.InDelta(t, 8*mib, s.liveBytes(), mib/4)

	// Neither an edit nor a label changes what a later import holds. Another tenant's disks are not used.
	s.pull(`coppice create a --from $R/app:a; coppice mount a a
		for file in large small; do printf poison | dd of=a/usr/$file conv=notrunc status=none; done
		coppice create b --from $R/app:b; coppice unmount a`)
	require.InDelta(t, 17*mib, s.liveBytes(), mib/4)

	s.sh(`coppice rm --purge a; coppice --tenant acme rm --purge a`)
	s.crash()
	s.sh(`for tenant in default acme; do
			coppice --tenant $tenant export b $tenant; cmp large $tenant/usr/large; cmp small $tenant/usr/small
		done`)
	require.InDelta(t, 14*mib, s.liveBytes(), mib/4)
}

// mislabelledLayer gives the digest of other content.
type mislabelledLayer struct{ v1.Layer }

func (mislabelledLayer) DiffID() (v1.Hash, error) { return imageLayer("other", "").DiffID() }

func TestAPullThatFailsSaysWhyAndLeavesNothing(t *testing.T) {
	s := newImageSite(t)
	good := imageLayer("large", randomText(200<<10))
	s.push("app:1", imageOf(runtime.GOARCH, good))
	s.push("app:escape", imageOf(runtime.GOARCH, good, imageLayer("../escaped", "1")))
	s.push("app:lie", imageOf(runtime.GOARCH, mislabelledLayer{good}))
	s.sh(`mkdir wrong helper; sed s/secret/guess/ docker/config.json > wrong/config.json
		echo '{"credsStore": "test"}' > helper/config.json
		printf '#!/bin/sh\necho %%q' '{"Username": "me", "Secret": "secret"}' > helper/docker-credential-test
		chmod +x helper/docker-credential-test`)
	before := s.liveBytes()

	for script, message := range map[string]string{
		"coppice create bad --from $R/app:2":                     "no such image",
		"coppice create bad --from $R/App::1":                    "oci://REGISTRY/IMAGE:TAG",
		"DOCKER_CONFIG=wrong coppice create bad --from $R/app:1": "docker login " + s.host,
		"coppice create bad --from $R/app:escape":                "leads outside the disk",
		"coppice create bad --block 1GiB --from $R/app:escape":   "leads outside the disk",
		"coppice create bad --from $R/app:lie":                   "does not match its digest",
		"coppice create work --from $R/app:1":                    `disk "work" already exists`,
		"TMPDIR=absent coppice create bad --from $R/app:1":       "set TMPDIR",
	} {
		s.fails(s.withRegistry(script), message)
	}
	for _, damage := range []func([]byte) []byte{
		func(blob []byte) []byte { return blob[:len(blob)/2] },
		func(blob []byte) []byte { blob[len(blob)/2] ^= 1; return blob },
	} {
		s.damage.Store(&damage)
		s.fails(s.withRegistry("coppice create bad --from $R/app:1"), "damaged or cut short")
	}
	s.damage.Store(nil)
	require.NotContains(t, s.sh("coppice ls; coppice ls --deleted; ls . tmp"), "bad")
	require.Empty(t, s.sh("find . -name escaped -o -path './tmp/*'"))
	require.Equal(t, before, s.liveBytes())

	s.pull("PATH=$PWD/helper:$PATH DOCKER_CONFIG=helper coppice create good --from $R/app:1")
}
