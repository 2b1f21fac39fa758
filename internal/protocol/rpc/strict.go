package rpc

import (
	"fmt"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// KnownFields makes a handler refuse a request with a field that its schema lacks. Ignoring a misspelt dry_run,
// or a limit that only a later release knows, would do more than the caller asked for.
//
// A newer client still works with an older server, since a field that has its default value is not sent. So
// a client must set a new field only when its user asks for what that field does.
func KnownFields() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(strictJSON("json")),
		connect.WithCodec(strictJSON("json; charset=utf-8")),
		connect.WithCodec(strictBinary{}),
	)
}

type strictJSON string

func (name strictJSON) Name() string { return string(name) }

func (strictJSON) Marshal(m any) ([]byte, error) { return protojson.Marshal(m.(proto.Message)) }

func (strictJSON) Unmarshal(data []byte, m any) error {
	message := m.(proto.Message)
	err := protojson.Unmarshal(data, message)
	if err != nil {
		return fmt.Errorf("%w; %s", err, listFields(message.ProtoReflect().Descriptor()))
	}
	return nil
}

func listFields(message protoreflect.MessageDescriptor) string {
	fields := message.Fields()
	if fields.Len() == 0 {
		return fmt.Sprintf("%s has no fields", message.Name())
	}
	names := make([]string, fields.Len())
	for i := range names {
		names[i] = string(fields.Get(i).Name())
	}
	return fmt.Sprintf("the fields of %s are %s", message.Name(), strings.Join(names, ", "))
}

type strictBinary struct{}

func (strictBinary) Name() string { return "proto" }

func (strictBinary) Marshal(m any) ([]byte, error) { return proto.Marshal(m.(proto.Message)) }

// MarshalAppend lets Connect reuse its buffers.
func (strictBinary) MarshalAppend(buffer []byte, m any) ([]byte, error) {
	return proto.MarshalOptions{}.MarshalAppend(buffer, m.(proto.Message))
}

func (strictBinary) Unmarshal(data []byte, m any) error {
	message := m.(proto.Message)
	if err := proto.Unmarshal(data, message); err != nil {
		return err
	}
	return refuseUnknown(message.ProtoReflect())
}

// refuseUnknown returns an error if a message, or one nested in it, has an unknown field. The error can give only the
// field's number, since the binary form has no names.
func refuseUnknown(message protoreflect.Message) (err error) {
	if unknown := message.GetUnknown(); len(unknown) > 0 {
		number, _, _ := protowire.ConsumeTag(unknown)
		return fmt.Errorf("unknown field %d of %s: the client is newer than the server; "+
			"upgrade the server, or leave out the new option", number, message.Descriptor().Name())
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		err = refuseUnknownIn(field, value)
		return err == nil
	})
	return err
}

func refuseUnknownIn(field protoreflect.FieldDescriptor, value protoreflect.Value) (err error) {
	switch {
	case field.Message() == nil, field.IsMap() && field.MapValue().Message() == nil:
	case field.IsMap():
		value.Map().Range(func(_ protoreflect.MapKey, item protoreflect.Value) bool {
			err = refuseUnknown(item.Message())
			return err == nil
		})
	case field.IsList():
		for i := 0; i < value.List().Len() && err == nil; i++ {
			err = refuseUnknown(value.List().Get(i).Message())
		}
	default:
		err = refuseUnknown(value.Message())
	}
	return err
}
