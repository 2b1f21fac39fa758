package node

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
)

func TestAnotherTenantSeesOnlyAnImagesFilesThroughS3(t *testing.T) {
	s, ctx := newSite(t), t.Context()
	admin := s.token("", &coppicev1.CreateTokenRequest{Admin: true}).GetSecret()
	ask := func(tenant, line, body string, want int, headers ...string) string {
		answer, status := s.askS3(admin, tenant, line, body, headers...)
		require.Equal(t, want, status, "%s: %s", line, answer)
		return answer
	}
	first := func(element, answer string) string {
		return regexp.MustCompile("<" + element + ">(.*?)<").FindStringSubmatch(answer)[1]
	}
	ask("", "PUT /base", "", http.StatusOK, "x-amz-bucket-object-lock-enabled", "true")
	ask("", "PUT /base/hidden", "secret", http.StatusOK)
	version := first("VersionId", ask("", "GET /base?versions", "", http.StatusOK))
	ask("", "DELETE /base/hidden", "", http.StatusNoContent)
	upload := first("UploadId", ask("", "POST /base/hidden?uploads", "", http.StatusOK))
	ask("", "PUT /base/hidden?partNumber=1&uploadId="+upload, "secret", http.StatusOK)
	ask("", "PUT /base/file", "public", http.StatusOK)
	must(s.admin.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: "base", Name: "v1"}))
	must(s.admin.SetImage(ctx, &coppicev1.SetImageRequest{Ref: "base@v1", Shared: true}))
	neighbour := s.client(client.Options{DataDir: s.dir, Tenant: "neighbour"})
	must(neighbour.CreateBranch(ctx, &coppicev1.CreateBranchRequest{Source: "base@v1", Name: "copy", Image: true}))

	require.Equal(t, "public", ask("neighbour", "GET /copy/file", "", http.StatusOK))
	for _, listing := range []string{"", "?versions", "?uploads"} {
		require.NotContains(t, ask("neighbour", "GET /copy"+listing, "", http.StatusOK), "hidden")
	}
	ask("neighbour", "GET /copy/hidden?versionId="+version, "", http.StatusNotFound)
	ask("neighbour", "GET /copy/hidden?uploadId="+upload, "", http.StatusNotFound)
	own := first("UploadId", ask("neighbour", "POST /copy/out?uploads", "", http.StatusOK))
	ask("neighbour", "PUT /copy/out?partNumber=1&uploadId="+own, "", http.StatusNotFound,
		"x-amz-copy-source", "copy/hidden?versionId="+version)
	require.Equal(t, "secret", ask("", "GET /base.v1/hidden?versionId="+version, "", http.StatusOK))
}

func TestTheLogNeverHasAnAccessKey(t *testing.T) {
	s := newSite(t)
	accessKey, _ := engine.KeyPair(s.owner)
	s.mustAskS3("PUT /secret-files/"+accessKey, "")
	for _, tenant := range []string{"neighbour", accessKey} {
		_, status := s.askS3(s.owner, tenant, "GET /", "")
		require.Equal(t, http.StatusForbidden, status)
	}
	s.revoke(accessKey)
	_, status := s.askS3(s.owner, "", "GET /", "")
	require.Equal(t, http.StatusForbidden, status)

	log := string(must(os.ReadFile(s.logFile)))
	require.Contains(t, log, s.tokenID)
	require.NotContains(t, log, strings.TrimPrefix(accessKey, s.tokenID+"_"))
}
