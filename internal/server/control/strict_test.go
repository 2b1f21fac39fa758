package control_test

import (
	"encoding/binary"
	"io"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestEveryMethodRefusesAnUnknownJSONFieldByName(t *testing.T) {
	server := serve(t)
	for _, name := range []protoreflect.FullName{
		coppicev1.DiskServiceName, coppicev1.NodeServiceName, coppicev1.FileServiceName,
		coppicev1.ClusterServiceName, coppicev1.AccessServiceName, coppicev1.PushServiceName,
	} {
		service, err := protoregistry.GlobalFiles.FindDescriptorByName(name)
		require.NoError(t, err)
		methods := service.(protoreflect.ServiceDescriptor).Methods()
		for i := range methods.Len() {
			method := methods.Get(i)
			contentType, body := "application/json", `{"dryrun": true}`
			if method.IsStreamingClient() || method.IsStreamingServer() {
				envelope := binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body)))
				contentType, body = "application/connect+json", string(envelope)+body
			}
			for _, charset := range []string{"", "; charset=UTF-8"} {
				url := server.URL + "/" + string(name) + "/" + string(method.Name())
				response, err := server.Client().Post(url, contentType+charset, strings.NewReader(body))
				require.NoError(t, err)
				answer, err := io.ReadAll(response.Body)
				require.NoError(t, err)
				require.NoError(t, response.Body.Close())
				require.Contains(t, string(answer), `unknown field \"dryrun\"`, url)
				require.Contains(t, string(answer), "invalid_argument", url)
			}
		}
	}
}

func TestAFieldThatOnlyANewerClientKnowsIsRefused(t *testing.T) {
	server := serve(t)
	client := coppicev1.NewDiskServiceClient(server.Client(), server.URL)
	newField := protowire.AppendVarint(protowire.AppendTag(nil, 900, protowire.VarintType), 1)

	request := &coppicev1.CreateDiskRequest{Name: "a"}
	request.ProtoReflect().SetUnknown(newField)
	_, err := client.CreateDisk(t.Context(), request)
	require.Equal(t, connect.CodeInvalidArgument, connect.CodeOf(err))
	require.ErrorContains(t, err, "unknown field 900 of CreateDiskRequest: the client is newer")

	xattr := &coppicev1.Xattr{Name: []byte("user.a")}
	xattr.ProtoReflect().SetUnknown(newField)
	stream, err := client.ImportDisk(t.Context())
	require.NoError(t, err)
	require.NoError(t, stream.Send(&coppicev1.ImportDiskRequest{Step: &coppicev1.ImportDiskRequest_Piece{
		Piece: &coppicev1.Piece{Entry: &coppicev1.Entry{Xattrs: []*coppicev1.Xattr{xattr}}},
	}}))
	_, err = stream.CloseAndReceive()
	require.ErrorContains(t, err, "unknown field 900 of Xattr")

	list, err := client.ListDisks(t.Context(), &coppicev1.ListDisksRequest{})
	require.NoError(t, err)
	require.Empty(t, list.GetDisks())
}
