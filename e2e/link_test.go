//go:build e2e

package e2e

import (
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// linkedSite is a server with a prefix of its own in a store.
type linkedSite struct {
	*site
	store  store
	prefix string
}

func TestLinkedDisks(t *testing.T) {
	for name, emulator := range map[string]func(*testing.T) string{
		"MinIO": minIO, "fake-gcs-server": fakeGCS, "Azurite": azurite,
	} {
		t.Run(name, func(t *testing.T) {
			store := startStore(t, emulator)
			for name, test := range map[string]func(linkedSite){
				"keys keep their exact names":          linkedSite.names,
				"every kind of folder is a directory":  linkedSite.folders,
				"encoded objects read as stored":       linkedSite.encoded,
				"properties survive every change":      linkedSite.properties,
				"outside changes show, or conflict":    linkedSite.outsiders,
				"a rename completes after a crash":     linkedSite.interruptedRename,
				"refused changes are kept":             linkedSite.refused,
				"a venv, git and SQLite work":          linkedSite.realWork,
				"a random history matches a real disk": linkedSite.randomHistory,
			} {
				t.Run(name, func(t *testing.T) {
					s := linkedSite{newSite(t), store, strings.ToLower(rand.Text())}
					s.start()
					test(s)
				})
			}
		})
	}
}

func TestALinkedFolderIsNotMountedInsideItself(t *testing.T) {
	s := newSite(t)
	s.start()
	s.sh("mkdir folder")
	s.fails("coppice mount file://$PWD/folder folder", "the folder that it shows")
	s.fails("coppice mount file://$PWD/folder folder/inside", "the folder that it shows")
	s.sh("coppice mount file://$PWD/folder beside")
}

func (s linkedSite) put(key, content string) { s.store.put(s.prefix+"/"+key, plain{content: content}) }
func (s linkedSite) get(key string) plain    { return s.store.get(s.prefix + "/" + key) }

// link mounts a new linked disk at the directory of its name.
func (s linkedSite) link(name, flags string) {
	s.sh("coppice create %[1]s --link '%[2]s' %[3]s; coppice mount %[1]s %[1]s", name, s.store.url(s.prefix), flags)
}

func (s linkedSite) contents() map[string]string {
	contents := map[string]string{}
	for _, key := range s.store.keys(s.prefix + "/") {
		contents[strings.TrimPrefix(key, s.prefix+"/")] = s.store.get(key).content
	}
	return contents
}

func (s linkedSite) status() *coppicev1.Link {
	return must(s.GetDisk(s.t.Context(), &coppicev1.GetDiskRequest{Name: "m"})).GetDisk().GetLink()
}

func (s linkedSite) names() {
	names := []string{"a b", "a+b", "%41", "#?", "é &<'"}
	if s.store.scheme != "azblob" { // Azurite does not escape a control character in its XML.
		names = append(names, "\x01")
	}
	want := map[string]string{"d/ok": "ok"}
	if s.store.scheme != "s3" { // MinIO refuses these keys.
		want["d//x"], want["d/"+strings.Repeat("x", 300)] = "empty name", "long name"
	}
	for key, content := range want {
		s.put(key, content)
	}
	for _, name := range names {
		s.put("in/"+name, name)
	}
	s.link("m", "")
	require.Equal(s.t, "ok", s.sh("ls -A m/d"))
	require.Len(s.t, s.status().GetSkipped(), len(want)-1)
	require.Len(s.t, must(os.ReadDir(s.path("m/in"))), len(names))
	for _, name := range names {
		require.NoError(s.t, os.Rename(s.path("m/in/"+name), s.path("m/in/"+name+name)))
		want["in/"+name+name] = name
	}
	s.sh("coppice flush")
	require.Equal(s.t, want, s.contents())
	for _, name := range names {
		require.Equal(s.t, name, string(must(os.ReadFile(s.path("m/in/"+name+name)))))
	}
	s.sh("rm -r m/in; coppice flush m")
	require.Empty(s.t, s.store.keys(s.prefix+"/in"))
}

func (s linkedSite) folders() {
	s.put("a/deep/x", "x")
	s.put("b/", "")
	if s.store.scheme == "azblob" {
		s.store.put(s.prefix+"/c", plain{metadata: map[string]string{"hdi_isfolder": "true"}})
	} else {
		s.put("c/", "")
	}
	s.sh("coppice mount '%[1]s' m; test -f m/a/deep/x -a -d m/b -a -d m/c; coppice unmount m; coppice mount '%[2]s' m",
		s.store.url(s.prefix), s.store.url(s.prefix+"/"))
	require.Equal(s.t, "1", s.sh("coppice ls --json | grep -c '\"name\"'"))
	s.sh("rm m/a/deep/x; mv m/b m/e; chmod 700 m/c; coppice flush; rmdir m/c; coppice flush")
	if s.store.scheme != "azblob" {
		require.Equal(s.t, map[string]string{"a/deep/": "", "e/": ""}, s.contents())
		return
	}
	require.Equal(s.t, map[string]string{"a/deep": "", "e": ""}, s.contents())
	require.Equal(s.t, "true", s.get("e").metadata["hdi_isfolder"])
}

func (s linkedSite) encoded() {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	must(w.Write([]byte(noise(3 << 20))))
	require.NoError(s.t, w.Close())
	s.store.put(s.prefix+"/page", plain{content: packed.String(), encoding: "gzip"})
	s.link("m", "")
	part := make([]byte, 100)
	must(s.open("m/page", os.O_RDONLY).ReadAt(part, 2<<20))
	require.Equal(s.t, packed.Bytes()[2<<20:][:100], part)
	require.EqualValues(s.t, packed.Len(), must(os.Stat(s.path("m/page"))).Size())
	require.True(s.t, bytes.Equal(packed.Bytes(), must(os.ReadFile(s.path("m/page")))))
}

func noise(n int) string {
	p := make([]byte, n)
	must(rand.Read(p))
	return string(p)
}

func (s linkedSite) properties() {
	contents := map[string]string{"small": "rows", "large": noise(12 << 20)}
	for key, content := range contents {
		s.store.put(s.prefix+"/"+key, plain{
			content: content, contentType: "text/csv", metadata: map[string]string{"team": "red"},
		})
	}
	s.link("m", "")
	s.sh("coppice checkpoint m before")
	for _, change := range []string{"chmod 600 $f", "mv $f $f.moved", "printf 1 >> $f.moved", "printf 2 >> $f.moved"} {
		s.sh("for f in m/small m/large; do %s; done; coppice flush", change)
	}
	s.sh("coppice mount m@before before")
	for key, content := range contents {
		o := s.get(key + ".moved")
		require.True(s.t, o.content == content+"12")
		require.Equal(s.t, []string{"text/csv", "red", "33152"},
			[]string{o.contentType, o.metadata["team"], o.metadata["mode"]})
		require.True(s.t, content == string(must(os.ReadFile(s.path("before/"+key)))))
	}
	require.Less(s.t, s.liveBytes(), int64(1<<20), "the large object's bytes were copied in")
}

func (s linkedSite) outsiders() {
	s.put("notes.txt", "old\n")
	s.link("m", "--refresh 1h")
	s.sh("cat m/notes.txt; test ! -e m/new; echo ours >> m/notes.txt")
	s.put("notes.txt", "theirs\n")
	s.put("new", "new")
	s.sh("coppice flush m; coppice refresh m")
	require.Equal(s.t, "theirs\nold\nours\nnew", s.sh("cat m/notes.txt m/notes.conflict-*.txt m/new"))
	require.Contains(s.t, s.sh("coppice status m"), "notes.txt was changed in the bucket too")
	require.Equal(s.t, "old\nours\n", s.get(string(s.status().GetConflicts()[0].GetKeptAs())).content)

	s.link("quick", "--refresh 400ms")
	s.sh("ls quick; cat quick/new; test ! -e quick/newer")
	s.put("new", "changed ")
	s.put("newer", "added")
	require.Equal(s.t, "changed added\n4", s.sh("sleep 0.4; cat quick/new quick/newer; echo; ls quick | wc -l"))
}

func (s linkedSite) interruptedRename() {
	want := map[string]string{}
	for i := range 100 {
		s.put(fmt.Sprintf("from/%d/%d", i%3, i), fmt.Sprint(i))
		want[fmt.Sprintf("to/%d/%d", i%3, i)] = fmt.Sprint(i)
	}
	s.link("m", "")
	s.store.proxy.Delay.Store(int64(100 * time.Millisecond))
	defer s.store.proxy.Delay.Store(0)
	require.Equal(s.t, "5", s.sh("mv m/from m/to; cat m/to/2/5; printf + >> m/to/1/7; sync m/to/1/7"))
	want["to/1/7"] += "+"
	flush := s.command("coppice flush")
	require.NoError(s.t, flush.Start())
	require.Eventually(s.t, func() bool {
		return len(s.store.keys(s.prefix+"/to/")) > 0
	}, time.Minute, 10*time.Millisecond)
	s.crash()
	require.Error(s.t, flush.Wait())
	s.store.proxy.Delay.Store(0)
	for key, content := range want {
		require.Equal(s.t, content, string(must(os.ReadFile(s.path("m/"+key)))))
	}
	s.sh("coppice flush")
	require.Equal(s.t, want, s.contents())
}

func (s linkedSite) refused() {
	s.put("theirs", "theirs")
	s.fails(fmt.Sprintf("coppice create m --link '%s'", strings.Replace(s.store.url(s.prefix), "bucket", "absent", 1)),
		"no such bucket")
	s.link("m", "")
	s.sh("ls m")
	s.store.proxy.Refuse.Store(http.StatusForbidden)
	defer s.store.proxy.Refuse.Store(0)
	s.fails(fmt.Sprintf("coppice create other --link '%s'", s.store.url(s.prefix)), "access denied")
	s.sh("printf ours > m/ours")
	require.ErrorContains(s.t, s.Stop(), "exit status 1")
	require.Contains(s.t, s.log(), "changes are pending for the linked bucket")
	s.start()
	s.fails("coppice flush", "access denied")
	require.Regexp(s.t, `1 change pending(.|\n)*FAULT.*access denied`, s.sh("coppice unmount m; coppice status m"))
	s.fails("coppice rm m", "still pending")
	s.store.proxy.Refuse.Store(0)
	s.sh("coppice flush; coppice rm m; coppice gc --grace 0s")
	require.Equal(s.t, map[string]string{"ours": "ours", "theirs": "theirs"}, s.contents())
}

// realWork runs real tools on a linked disk, and then checks their work on a second disk, which sees only the bucket.
func (s linkedSite) realWork() {
	need(s.t, "git", "python3", "sqlite3")
	s.link("m", "")
	s.sh(`cd m; python3 -m venv --without-pip venv; echo 'print("imported")' > $(echo venv/lib/*/site-packages)/greet.py
		git init -q repo; cp -r "$(go env GOROOT)/src/container" repo; chmod -R u+w repo; git -C repo add .
		git -C repo commit -qm one
		sqlite3 db 'pragma journal_mode=wal; create table t(body); insert into t values(randomblob(50000))'
		coppice flush; git -C repo mv container moved; git -C repo commit -qm two; git -C repo gc -q
		sqlite3 db 'insert into t values(randomblob(50000))'; coppice flush; coppice branch m wreck
		coppice mount wreck ../wreck`)
	s.sh("rm -rf wreck/*; coppice flush")
	s.link("again", "")
	require.Equal(s.t, s.fingerprint("m", true), s.fingerprint("again", true))
	require.Equal(s.t, "imported\n2\nok\n2",
		s.sh(`cd again; venv/bin/python -m greet; git -C repo fsck --strict; git -C repo diff --exit-code HEAD
		git -C repo rev-list --count HEAD; sqlite3 db 'pragma integrity_check; select count(*) from t'`))
	s.sh("coppice check")
}
