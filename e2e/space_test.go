//go:build e2e

package e2e

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDuLogAndAQuotaErrorNameWhatHoldsTheSpace(t *testing.T) {
	s := serving(t)
	s.sh(`head -c 8M /dev/urandom > work/large; coppice checkpoint work heavy; rm work/large
		coppice checkpoint work light`)
	require.Regexp(t, `work@heavy +8.0 MiB\n(.*\n)*work@light +0 B`, s.sh("coppice du work"))
	require.Regexp(t, `work@heavy .* 8.0 MiB`, s.sh("coppice log work"))

	s.sh(`coppice tenant create acme --quota 8M; export COPPICE_TENANT=acme
		coppice create small; coppice create heavy; coppice mount small small; coppice mount heavy heavy
		head -c 6M /dev/urandom > heavy/file; sync heavy/file; head -c 6M /dev/urandom > image`)
	require.InDelta(t, 2<<20, must(strconv.Atoi(s.sh("df -B1 --output=avail small | tail -1"))), 1<<17)
	s.fails("coppice --tenant acme create more --block 16M --from image", "would free the most: heavy (6.0 MiB)")
}
