//go:build e2e

package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
)

const makefile = `program: main.o
	cp main.o program
main.o: main.c header.h
	cat main.c header.h > main.o
`

func TestMakeRebuildsWhatAMergeChanged(t *testing.T) {
	need(t, "make")
	t.Parallel()
	s := serving(t)
	require.NoError(t, os.WriteFile(s.path("work/Makefile"), []byte(makefile), 0o644))
	s.sh("echo old > work/main.c; echo old > work/header.h; coppice branch work first; coppice mount first first")
	const build = "make -s -C work 2>&1; xargs < work/program"

	s.sh("echo new > first/main.c")
	require.Equal(t, "old old", s.sh(build))
	s.sh("coppice merge first work")
	require.Equal(t, "new old", s.sh(build))

	// What a branch built lacks the disk's own changes.
	s.sh("coppice branch work second; coppice mount second second; echo newer > second/main.c; make -C second")
	s.sh("echo new > work/header.h; coppice merge second work")
	require.Equal(t, "newer new", s.sh(build))
	s.sh("make -q -C work")
}

func TestMakeRebuildsMergedOutputThatLacksTheDisksEdit(t *testing.T) {
	need(t, "make")
	need(t, "cc")
	t.Parallel()
	for _, inputs := range []string{"a.c b.c", "a.o b.o"} {
		s := serving(t)
		for name, text := range map[string]string{
			"Makefile": "program: " + inputs + "\n\tcc -o program " + inputs + "\n",
			"a.c":      "int a(void) { return 1; }\n",
			"b.c":      "#include <stdio.h>\nint a(void);\nint main(void) { printf(\"a=%d b=1\", a()); }\n",
		} {
			require.NoError(t, os.WriteFile(s.path("work/"+name), []byte(text), 0o644))
		}
		s.sh("coppice branch work other; coppice mount other other; sed -i s/b=1/b=2/ work/b.c")
		s.sh("sed -i s/1/2/ other/a.c; make -C other; coppice merge other work")
		require.Equal(t, "a=2 b=2", s.sh("make -s -C work; work/program"), inputs)
		s.sh("make -q -C work")
	}
}

func TestTheJSONOfALongDiffIsOneDocument(t *testing.T) {
	t.Parallel()
	s := serving(t)
	s.sh(`coppice branch work before; cd work; touch $(seq -f "%%0250g" 2000)`)
	var diff struct {
		Kind    string
		Changes []struct{ Path string }
	}
	require.NoError(t, json.Unmarshal([]byte(s.sh("coppice diff before work --json")), &diff))
	require.Equal(t, "files", diff.Kind)
	require.Len(t, diff.Changes, 2000)
}

const copyTheReport = `
import json, mmap, os, shutil, subprocess, sys
report = sys.argv[1] + "/.coppice/status.json"
with open(report, "rb") as earlier:
    subprocess.run(["coppice", "set", "work", "--label", sys.argv[1] + "=" + "x" * 100], check=True)
    shutil.copy(report, "by-shutil")
    subprocess.run(["cp", report, "by-cp"], check=True)
    subprocess.run(f"tar -cf - -C {os.path.dirname(report)} status.json | tar -xO > by-tar", shell=True, check=True)
    with open(report, "rb") as source, open("by-sendfile", "wb") as copy:
        os.sendfile(copy.fileno(), source.fileno(), 0, 1 << 20)
        text = source.read()
        assert os.fstat(source.fileno()).st_size == len(text)
        assert mmap.mmap(source.fileno(), 0, prot=mmap.PROT_READ)[:] == text
    for copy in "by-shutil", "by-cp", "by-tar", "by-sendfile":
        status = json.load(open(copy))
        assert sys.argv[1] in status["labels"] and status["in_bucket"] is False, copy
        os.remove(copy)
    assert sys.argv[1] not in json.load(earlier)["labels"]
`

func TestEveryWayOfCopyingTheStatusFileGivesTheReport(t *testing.T) {
	need(t, "python3")
	t.Parallel()
	s := servingFar(t, "far")
	s.sh("coppice mount work near")
	require.NoError(t, os.WriteFile(s.path("copies.py"), []byte(copyTheReport), 0o644))
	s.sh("python3 copies.py near; python3 copies.py far")
}

func TestAChangeToALinkedObjectKeepsItsExpiresHeader(t *testing.T) {
	s := linkedSite{newSite(t), startStore(t, minIO), "site"}
	s.start()
	outsider := s.store.outsider.(s3Outsider)
	must(outsider.PutObject(t.Context(), &s3.PutObjectInput{
		Bucket: new("bucket"), Key: new("site/page"), Body: strings.NewReader("old"),
		Expires: new(time.Date(2040, time.January, 1, 0, 0, 0, 0, time.UTC)),
	}))
	s.link("site", "")
	for _, change := range []string{"chmod 600 site/page", "echo new > site/page"} {
		s.sh("%s; coppice flush", change)
		head := must(
			outsider.HeadObject(t.Context(), &s3.HeadObjectInput{Bucket: new("bucket"), Key: new("site/page")}))
		require.Equal(t, "Sun, 01 Jan 2040 00:00:00 GMT", aws.ToString(head.ExpiresString), change)
	}
}
