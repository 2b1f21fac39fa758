package proxy

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"connectrpc.com/connect"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"
)

func TestAnS3ClientLearnsWhyThereIsNoLeaderAndMayTryAgain(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		RefuseS3(w, r, connect.CodeUnavailable, errors.New("a <majority> is down"))
	}))
	defer server.Close()
	client := s3.New(s3.Options{
		BaseEndpoint: &server.URL, Region: "any", Credentials: aws.AnonymousCredentials{}, Retryer: aws.NopRetryer{},
	})
	_, err := client.ListBuckets(t.Context(), nil)
	require.ErrorContains(t, err, "ServiceUnavailable: a <majority> is down")
	require.True(t, retry.NewStandard().IsErrorRetryable(err))
}
