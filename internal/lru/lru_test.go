package lru

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheLeastRecentlyUsedEntriesMakeRoom(t *testing.T) {
	var removed string
	c := New[string, int](100, func(key string) { removed += key })
	c.Add("a", 1, 30)
	c.Add("b", 2, 30)
	c.Add("c", 3, 30)
	c.Get("a")
	c.Peek("b")
	c.Add("d", 4, 60)
	require.Equal(t, "bc", removed)
	require.EqualValues(t, 90, c.Used())

	c.SetLimit(60)
	require.Equal(t, "bca", removed)
	c.Trim(0)
	require.Zero(t, c.Used())
}

func TestAKeyThatIsAddedTwiceCountsOnce(t *testing.T) {
	c := New[string, int](100, nil)
	c.Add("a", 1, 30)
	c.Add("a", 2, 40)
	value, _ := c.Get("a")
	require.Equal(t, 1, value)
	require.True(t, c.Remove("a"))
	require.Zero(t, c.Used())
}

func TestAnOversizedEntryStaysUntilTheNextComes(t *testing.T) {
	c := New[string, int](100, nil)
	c.Add("large", 1, 500)
	_, found := c.Get("large")
	require.True(t, found)
	c.Add("small", 2, 10)
	require.EqualValues(t, 10, c.Used())
}
