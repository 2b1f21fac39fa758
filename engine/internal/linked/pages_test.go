package linked

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

func TestCutsRiseFromAPagesLastKeyAndStayInItsFolder(t *testing.T) {
	rng, letters, guesses := rand.New(rand.NewPCG(1, 1)), []rune("019af.-~ é日"), 0
	for range 2000 {
		var keys []string
		for range 1 + rng.IntN(30) {
			key := "dir/"
			for range 1 + rng.IntN(6) {
				key += string(letters[rng.IntN(1+rng.IntN(len(letters)))])
			}
			keys = append(keys, key+strings.Repeat("/", rng.IntN(2)))
		}
		slices.Sort(keys)
		var page []backends.Entry
		for _, key := range keys[:1+len(keys)/8] {
			page = append(page, backends.Entry{Object: backends.Object{Key: key}})
		}
		cuts := guessCuts("dir/", page)
		for i, cut := range cuts {
			if i == 0 {
				guesses++
				require.Equal(t, page[len(page)-1].Key, cut)
				continue
			}
			name, inside := strings.CutPrefix(cut, "dir/")
			require.Greater(t, cut, cuts[i-1])
			require.True(t, inside && utf8.ValidString(cut) && !strings.Contains(name, "/"), "%q", cuts)
		}
	}
	require.Positive(t, guesses)
}
