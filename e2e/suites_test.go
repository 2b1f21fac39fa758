//go:build e2e && outside

package e2e

import (
	"flag"
	"testing"

	"github.com/stretchr/testify/require"
)

// These tests run outside suites, when they are given. See docs/development.md.
var (
	pjdfstest = flag.String("pjdfstest", "", "the absolute path of a built pjdfstest checkout")
	fsx       = flag.String("fsx", "", "the absolute path of xfstests' fsx")
	fsxOps    = flag.Int("fsx-ops", 100_000, "how many operations fsx does in each mode")
)

func TestPjdfstest(t *testing.T) {
	if *pjdfstest == "" {
		t.Skip("no -pjdfstest was given")
	}
	need(t, "prove")
	run := func(t *testing.T, s *site, _ func(string)) {
		output := s.sh("cd work; prove --recurse --QUIET '%s/tests'", *pjdfstest)
		require.Contains(t, output, "Result: PASS")
		t.Log(output)
	}
	onEachMount(t, run)
	t.Run("linked", func(t *testing.T) { run(t, servingLinked(t), nil) })
}

// servingLinked is like serving, with the disk linked to an empty bucket.
func servingLinked(t *testing.T) *site {
	url := minIO(t)
	s := newSite(t)
	s.start()
	s.sh("coppice create work --link '%s' && coppice mount work work", url)
	return s
}

func TestFsx(t *testing.T) {
	if *fsx == "" {
		t.Skip("no -fsx was given")
	}
	onEachMount(t, func(t *testing.T, s *site, _ func(string)) {
		for name, options := range map[string]string{
			"cached": "-c 50 -l 4000000",
			"direct": "-Z -R -W -r 512 -w 512 -t 512",
			"small":  "-c 10 -o 300 -l 100000",
		} {
			output := s.sh("'%s' -q -S 1 -N %d -P . %s work/%s", *fsx, *fsxOps, options, name)
			require.Contains(t, output, "A-OK")
			t.Log(name, output)
		}
		s.sh("coppice check")
	})
}
