package record

import (
	"google.golang.org/protobuf/proto"
)

// Encode returns a message's stored form. The only message that cannot be encoded has a string field that is not
// UTF-8, so callers must put arbitrary bytes in bytes fields.
func Encode(m proto.Message) []byte {
	b, _ := proto.Marshal(m)
	return b
}
