package control_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func TestAMergesResponseIsBoundedHoweverLongItsPathsAre(t *testing.T) {
	const depth = 600
	server, ctx := serve(t), t.Context()
	client := coppicev1.NewDiskServiceClient(server.Client(), server.URL)
	deepest := strings.Repeat(strings.Repeat("n", 200)+"/", depth-1) + "last"
	stream, err := client.ImportDisk(ctx)
	require.NoError(t, err)
	for _, step := range []*coppicev1.ImportDiskRequest{
		{Step: &coppicev1.ImportDiskRequest_Disk{Disk: &coppicev1.CreateDiskRequest{Name: "deep"}}},
		{Step: &coppicev1.ImportDiskRequest_Piece{Piece: &coppicev1.Piece{
			Entry: &coppicev1.Entry{Path: []byte(deepest), Mode: syscall.S_IFDIR | 0o755},
		}}},
		{Step: &coppicev1.ImportDiskRequest_End{End: true}},
	} {
		require.NoError(t, stream.Send(step))
	}
	_, err = stream.CloseAndReceive()
	require.NoError(t, err)
	_, err = client.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: "empty"})
	require.NoError(t, err)
	request := &coppicev1.MergeRequest{Source: "deep", Disk: "empty", Base: "empty", DryRun: true}

	whole, err := client.Merge(ctx, request)
	require.NoError(t, err)
	require.True(t, whole.GetTruncated())
	require.Less(t, proto.Size(whole), 17<<20)

	request.FolderTable = true
	table, err := client.Merge(ctx, request)
	require.NoError(t, err)
	require.False(t, table.GetTruncated())
	require.Less(t, proto.Size(table), depth*500)
	require.Len(t, table.GetChanges(), depth)
	require.Equal(t, deepest, string(result.WithWholePaths(table, table.GetChanges()[depth-1]).GetPath()))
	for i, change := range whole.GetChanges() {
		require.True(t, proto.Equal(change, result.WithWholePaths(table, table.GetChanges()[i])), i)
	}
}
