package s3gw

import (
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheChecksumOfNothingIsIgnoredInAURL(t *testing.T) {
	s := newSite(t)
	require.Equal(t, "BadDigest", s.ask("PUT /b/k?x-amz-checksum-crc32=AAAAAQ%3D%3D", "new").outcome)
	require.Equal(t, "BadDigest", s.ask("PUT /b/k", "new", "X-Amz-Checksum-Crc32", "AAAAAA==").outcome)
	require.Equal(t, "200", s.ask("PUT /b/k?x-amz-checksum-crc32=AAAAAA%3D%3D", "new").outcome)
	require.Equal(t, "new", s.get("k"))
}

func TestWhatClientsSendByHabitWorksUnlessItCannotBeHonoured(t *testing.T) {
	s := newSite(t)
	for want, answers := range map[string][]answer{
		"200": {
			s.ask("GET /b?list-type=2&metadata=true", ""), s.ask("PUT /b/k?acl", s.ask("GET /b/k?acl", "").body),
			s.ask("PUT /b?acl", "", "X-Amz-Acl", "private"), s.ask("GET /b?requestPayment", ""),
			s.ask("PUT /b/k", "old", "X-Amz-Tagging-Count", "1", "X-Amz-Storage-Class", "STANDARD_IA"),
		},
		"NotImplemented": {
			s.ask("PUT /b/k?acl", "", "X-Amz-Acl", "public-read"), s.ask("PUT /b/k", "new", encryptionHeader, aes256),
			s.ask("PUT /b?acl", strings.Replace(s.ask("GET /b?acl", "").body, fullControl, "READ", 1)),
			s.ask("PUT /b/k", "new", "X-Amz-Storage-Class", "DEEP_ARCHIVE"),
		},
		"AccessDenied":       {s.ask("PUT /b/k", "new", "X-Amz-Expected-Bucket-Owner", "111122223333")},
		"NoSuchKey":          {s.ask("GET /b/absent?acl", "")},
		"NoSuchBucketPolicy": {s.ask("GET /b?policy", "")},
	} {
		for i, got := range answers {
			require.Equal(t, want, got.outcome, "%d: %s", i, got.body)
		}
	}
	s.requireUntouched()
	grants := must(s.GetObjectAcl(t.Context(), &s3.GetObjectAclInput{Bucket: b, Key: k})).Grants
	require.Equal(t, types.PermissionFullControl, grants[0].Permission)
	require.Equal(t, types.TypeCanonicalUser, grants[0].Grantee.Type)
}

func TestLifecycleRulesComeBackAsTheyWereSetOrAreRefusedWhole(t *testing.T) {
	s := newSite(t)
	rules := []types.LifecycleRule{{
		ID: new("cache"), Status: types.ExpirationStatusEnabled, Filter: &types.LifecycleRuleFilter{Prefix: k},
		Expiration: &types.LifecycleExpiration{Days: new(int32(7))},
	}, {
		ID: new("large"), Status: types.ExpirationStatusDisabled,
		Filter: &types.LifecycleRuleFilter{And: &types.LifecycleRuleAndOperator{
			Tags: []types.Tag{{Key: k, Value: b}}, ObjectSizeGreaterThan: new(int64(0)),
		}},
		NoncurrentVersionExpiration: &types.NoncurrentVersionExpiration{NoncurrentDays: new(int32(1))},
	}}
	must(s.PutBucketLifecycleConfiguration(t.Context(), &s3.PutBucketLifecycleConfigurationInput{
		Bucket: b, LifecycleConfiguration: &types.BucketLifecycleConfiguration{Rules: rules},
	}))
	const day = "<Expiration><Days>1</Days></Expiration>"
	for rule, want := range map[string]string{
		"<Filter><Prefx>a</Prefx></Filter>" + day:                             "NotImplemented",
		"<Filter/><Transition><Days>1</Days></Transition>":                    "NotImplemented",
		"<Filter><Prefix>a</Prefix><And/></Filter>" + day:                     "MalformedXML",
		"<Filter/><Expiration><Days>0</Days></Expiration>":                    "InvalidArgument",
		"<Filter/><Expiration><Date>2040-01-01T10:00:00Z</Date></Expiration>": "InvalidArgument",
		"<Filter/>": "InvalidArgument", day: "MalformedXML",
	} {
		body := "<LifecycleConfiguration><Rule><Status>Enabled</Status>" + rule + "</Rule></LifecycleConfiguration>"
		require.Equal(t, want, s.ask("PUT /b?lifecycle", body).outcome, rule)
	}
	got := must(s.GetBucketLifecycleConfiguration(t.Context(), &s3.GetBucketLifecycleConfigurationInput{Bucket: b}))
	require.Equal(t, rules, got.Rules)
	require.Contains(t, s.ask("HEAD /b/k", "").Get("X-Amz-Expiration"), `00:00:00 GMT", rule-id="cache"`)
	require.Equal(t, "204", s.ask("DELETE /b?lifecycle", "").outcome)
	require.Equal(t, "NoSuchLifecycleConfiguration", s.ask("GET /b?lifecycle", "").outcome)
}
