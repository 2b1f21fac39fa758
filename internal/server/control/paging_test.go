package control_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestThePagesOfAListingAddUpToAllOfIt(t *testing.T) {
	server := serve(t)
	call := func(method, format string, args ...any) (answer map[string]any) {
		response, err := server.Client().Post(server.URL+"/coppice.v1."+method, "application/json",
			strings.NewReader(fmt.Sprintf(format, args...)))
		require.NoError(t, err)
		require.NoError(t, json.NewDecoder(response.Body).Decode(&answer))
		require.NoError(t, response.Body.Close())
		require.Equal(t, http.StatusOK, response.StatusCode, answer)
		return answer
	}
	for i := range 11 {
		call("DiskService/CreateDisk", `{"name": "d%d"}`, i)
		call("DiskService/CreateDisk", `{"name": "gone%d"}`, i)
		call("DiskService/Remove", `{"ref": "gone%d"}`, i)
		call("DiskService/CreateCheckpoint", `{"disk": "d0", "name": "c%d"}`, i)
		call("AccessService/CreateTenant", `{"name": "t%d"}`, i)
		call("AccessService/CreateToken", `{}`)
	}
	for method, field := range map[string]string{
		"DiskService/ListDisks": "disks", "DiskService/ListCheckpoints": "checkpoints",
		"DiskService/ListDeleted": "disks", "DiskService/MeasureSpace": "entries",
		"AccessService/ListTenants": "tenants", "AccessService/ListTokens": "tokens",
	} {
		count := func(answer map[string]any) int { return len(answer[field].([]any)) }
		distinct := map[string]bool{}
		for cursor, more := "", true; more; {
			page := call(method, `{"limit": 3, "cursor": %q}`, cursor)
			require.LessOrEqual(t, count(page), 3, method)
			for _, item := range page[field].([]any) {
				require.False(t, distinct[fmt.Sprint(item)], method)
				distinct[fmt.Sprint(item)] = true
			}
			cursor, more = page["nextCursor"].(string)
		}
		require.Len(t, distinct, count(call(method, `{}`)), method)
	}
}
