package index

import (
	"bytes"

	"github.com/cockroachdb/pebble/v2"
)

// cursor looks up many keys with one iterator. While the keys rise it reads each of Pebble's blocks at most once,
// whereas every Get starts again from the top of each table.
type cursor struct {
	db pebble.Reader
	it *pebble.Iterator // opened at the first look-up
}

// get calls use with a key's value, if the key has one.
func (c *cursor) get(key []byte, use func([]byte) error) (err error) {
	if c.it == nil {
		c.it, err = c.db.NewIter(nil)
		if err != nil {
			return explain(err)
		}
	}
	// The limit keeps a look-up of an absent key from stepping over the deleted keys after it.
	state := c.it.SeekGEWithLimit(key, append(key[:len(key):len(key)], 0))
	if state != pebble.IterValid || !bytes.Equal(c.it.Key(), key) {
		return explain(c.it.Error())
	}
	value, err := c.it.ValueAndErr()
	if err != nil {
		return explain(err)
	}
	return use(value)
}

func (c *cursor) close() error {
	if c.it == nil {
		return nil
	}
	return explain(c.it.Close())
}
