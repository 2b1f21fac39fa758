package s3_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
	"github.com/coppicefs/coppice/internal/testutil/buckettest"
)

func TestProvidersRefusalsForLackOfRoomAreErrFull(t *testing.T) {
	for name, value := range buckettest.StaticAWSCredentials("user", "password") {
		t.Setenv(name, value)
	}
	for code, status := range map[string]int{
		"XMinioAdminBucketQuotaExceeded": http.StatusBadRequest, "QuotaExceeded": http.StatusForbidden,
		"XMinioStorageFull": http.StatusInsufficientStorage, "AnyOther": http.StatusInsufficientStorage,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
			_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
		}))
		bucket, err := bucketurl.Open(t.Context(), "s3://bucket/prefix?endpoint="+server.URL, backends.Policy{})
		require.NoError(t, err)
		_, err = bucket.Put(t.Context(), "key", backends.Text("content"), backends.Condition{})
		require.ErrorIs(t, err, backends.ErrFull, code)
		require.NoError(t, bucket.Close())
		server.Close()
	}
}
