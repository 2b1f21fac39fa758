package index

import (
	"fmt"

	"github.com/cockroachdb/pebble/v2"
	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file stores the catalog's states, which are the only values that hold users' text.

// States visits the catalog in order of id.
func (x *Index) States(visit func(*record.State) error) error {
	return x.guard(func() error { return x.states(x.db, visit) })
}

func (x *Index) states(db pebble.Reader, visit func(*record.State) error) error {
	return each(db, all(statePrefix), func(key, value []byte) error {
		state := &record.State{}
		if err := x.decodeState(key, value, state); err != nil {
			return err
		}
		return visit(state)
	})
}

func (x *Index) encodeState(key []byte, state *record.State) ([]byte, error) {
	encoded, err := proto.Marshal(state)
	if err != nil || x.cipher == nil {
		return encoded, err
	}
	return x.cipher.Seal(nil, nil, encoded, key), nil
}

func (x *Index) decodeState(key, value []byte, state *record.State) error {
	encoded, err := x.decryptState(key, value)
	if err != nil {
		return err
	}
	return record.Decode(encoded, state)
}

func (x *Index) decryptState(key, value []byte) ([]byte, error) {
	if x.cipher == nil {
		return value, nil
	}
	encoded, err := x.cipher.Open(nil, nil, value, key)
	if err != nil {
		return nil, fmt.Errorf("%w: entry %d is not encrypted with its key", ErrCorrupt, number(key, 0))
	}
	return encoded, nil
}
