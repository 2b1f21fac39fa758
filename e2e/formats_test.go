//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"al.essio.dev/pkg/shellescape"
	"github.com/stretchr/testify/require"
)

var (
	recordFormat = flag.String("record-format", "",
		"first store what this program writes, as the fixture of a new format `version`")
	formatsDir = must(filepath.Abs("testdata/formats"))
)

// apart runs a script after setting.sh, in namespaces of its own, so that its processes and its mounts end with it.
func (s *site) apart(script string) string {
	s.t.Helper()
	return s.sh("PATH=%s:$PATH FORMATS=%s GUEST=%s unshare --mount --net --pid --mount-proc --kill-child bash -euo "+
		"pipefail -c %s",
		filepath.Dir(must(exec.LookPath("pytest"))), formatsDir, guestDir,
		shellescape.Quote(". $FORMATS/setting.sh\n"+script))
}

// This test does not run in parallel, since its namespaces would hold the mounts of other tests.
func TestWhatEachFormatVersionStoredOpensWhole(t *testing.T) {
	need(t, "pytest", "unshare", "xz")
	if to := filepath.Join(formatsDir, *recordFormat); *recordFormat != "" {
		require.NoFileExists(t, to+".tar.xz", "a fixture is never replaced")
		s := newSite(t)
		s.apart(". $FORMATS/record.sh")
		s.sh("cp store.tar.xz %[1]s.tar.xz; cp survey.txt %[1]s.txt", to)
	}
	const (
		noBucket = "a data directory with no bucket"
		survey   = "python $FORMATS/survey.py; coppice check --deep > /dev/null\n"
		hasLate  = "rm -rf copy; coppice export late copy > /dev/null; diff -r copy linked\n"
		goesOn   = "coppice branch work@first new > /dev/null; coppice gc --grace 0s > /dev/null; down TERM; up; " +
			"coppice check > /dev/null\n"
	)
	fixtures := must(filepath.Glob(formatsDir + "/*.tar.xz"))
	require.NotEmpty(t, fixtures)
	for _, fixture := range fixtures {
		whole := strings.TrimSpace(string(must(os.ReadFile(strings.TrimSuffix(fixture, ".tar.xz") + ".txt"))))
		for _, c := range []struct{ from, script, want string }{
			{
				"a data directory",
				"up --take-over; mountpoint -q work; ! coppice sandbox egress box | grep lacks || exit\n" +
					survey + hasLate +
					goesOn, whole,
			},
			{"one with no index", "rm -r single/index; up --take-over\n" + survey + hasLate, whole},
			{
				"a bucket", // Only --salvage lets a store that may be a copy write to its tenant's bucket.
				"rm -r single; up --take-over; ! coppice ls | grep late || exit\n" + survey +
					"down TERM; up --salvage\n" + goesOn, whole,
			},
			{
				"a cluster",
				"cluster_up; export COPPICE_DATA=/mnt/b; coppice check --deep > /dev/null\n" + hasLate +
					"coppice ls | cut -d ' ' -f 1", "NAME\nflushed\nlate",
			},
			{
				noBucket,
				"export COPPICE_DATA=/mnt/no-bucket; coppice serve 2>> server.log & await\n" + hasLate +
					"coppice export flushed early > /dev/null; diff -r early linked; coppice check --deep > /dev/null",
				"",
			},
		} {
			if c.from == noBucket && filepath.Base(fixture) == "1.tar.xz" { // That fixture has no such directory.
				continue
			}
			t.Run(fmt.Sprintf("%s from %s", filepath.Base(fixture), c.from), func(t *testing.T) {
				t.Parallel()
				require.Equal(t, c.want, newSite(t).apart(fmt.Sprintf("tar -xf %s\n%s", fixture, c.script)))
			})
		}
	}
}
