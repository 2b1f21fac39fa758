package s3gw

import (
	"net/http"
	"slices"

	"github.com/johannesboyne/gofakes3"
)

// This file answers for the settings that cannot be changed here. A request to set one succeeds only if it asks for
// what is so already.

const (
	ownerPays    = "<Payer>BucketOwner</Payer>"
	ownerOwnsAll = "<Rule><ObjectOwnership>BucketOwnerEnforced</ObjectOwnership></Rule>"
	notPublic    = "<IsPublic>false</IsPublic>"
	blocked      = "<BlockPublicAcls>true</BlockPublicAcls><IgnorePublicAcls>true</IgnorePublicAcls>" +
		"<BlockPublicPolicy>true</BlockPublicPolicy><RestrictPublicBuckets>true</RestrictPublicBuckets>"
)

// absent answers for a setting that no bucket has.
func absent(c code) func(*request) error {
	return func(*request) error { return failf(c, "buckets on this server do not have that setting") }
}

// fixed answers with an element whose content is always the same.
func fixed(name, content string) func(*request) error {
	return func(r *request) error {
		return r.replyXML(name, struct {
			Content string `xml:",innerxml"`
		}{content})
	}
}

// checkExpectedOwner takes a tenant's name for an account's id.
func (r *request) checkExpectedOwner() error {
	for _, header := range []string{"X-Amz-Expected-Bucket-Owner", "X-Amz-Source-Expected-Bucket-Owner"} {
		if owner := r.Header.Get(header); owner != "" && owner != r.caller.Tenant() {
			return failf(codeAccessDenied, "the bucket's owner is the tenant %q", r.caller.Tenant())
		}
	}
	return nil
}

const fullControl = "FULL_CONTROL"

type accessControlPolicy struct {
	Owner  *gofakes3.UserInfo
	Grants []grant `xml:"AccessControlList>Grant"`
}

type grant struct {
	Grantee    grantee
	Permission string
}

type grantee struct {
	Schema string `xml:"xmlns:xsi,attr"`
	Type   string `xml:"xsi:type,attr"`
	gofakes3.UserInfo
}

// requireTarget fails if the request is for an object that does not exist.
func (r *request) requireTarget() error {
	if r.route.target != object {
		return nil
	}
	d, err := r.describe(false)
	if err == nil {
		r.setVersion(d.Object)
	}
	return err
}

func (r *request) getACL() error {
	if err := r.requireTarget(); err != nil {
		return err
	}
	owner := grantee{"http://www.w3.org/2001/XMLSchema-instance", "CanonicalUser", *r.owner()}
	return r.replyXML("AccessControlPolicy", accessControlPolicy{r.owner(), []grant{{owner, fullControl}}})
}

// putACL accepts a canned ACL that checkHeaders has allowed, or a list that gives only the owner full control.
func (r *request) putACL() error {
	var message accessControlPolicy
	if err := r.readXML(&message, maxSetting, true); err != nil {
		return err
	}
	isOther := func(g grant) bool { return g.Grantee.ID != r.caller.Tenant() || g.Permission != fullControl }
	if len(message.Grants) == 0 && r.Header.Get("X-Amz-Acl") == "" || slices.ContainsFunc(message.Grants, isOther) {
		return failf(gofakes3.ErrNotImplemented,
			"x-amz-acl or the list must give the owner alone full control; share through a token or a presigned URL")
	}
	if err := r.objects.Writable(); err != nil {
		return err
	}
	if err := r.requireTarget(); err != nil {
		return err
	}
	return r.reply(http.StatusOK)
}

const (
	encryptionHeader = "x-amz-server-side-encryption"
	aes256           = "AES256"
)

var errNotEncrypted = failf(gofakes3.ErrNotImplemented,
	"objects are encrypted only if the server has a --key-file, and never on a linked disk; nothing was changed")

// checkEncryption refuses a request for encryption that would not happen, and reports encryption that does.
func (r *request) checkEncryption() error {
	encrypted := r.objects != nil && r.objects.Encrypted()
	switch asked := r.Header.Get(encryptionHeader) != ""; {
	case asked && (r.Method == http.MethodGet || r.Method == http.MethodHead):
		return failf(gofakes3.ErrInvalidArgument, "%s is only for requests that store an object", encryptionHeader)
	case asked && !encrypted && r.objects != nil:
		return errNotEncrypted
	case encrypted && (r.route.target == object || r.form != nil):
		r.setHeader(encryptionHeader, aes256)
	}
	return nil
}

type encryptionConfiguration struct {
	Algorithm string `xml:"Rule>ApplyServerSideEncryptionByDefault>SSEAlgorithm"`
}

func (r *request) getEncryption() error {
	if !r.objects.Encrypted() {
		return failf(codeNoEncryption, "the server does not encrypt this bucket")
	}
	return r.replyXML("ServerSideEncryptionConfiguration", encryptionConfiguration{aes256})
}

func (r *request) putEncryption() error {
	if err := r.objects.Writable(); err != nil {
		return err
	}
	var message encryptionConfiguration
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	if message.Algorithm != aes256 {
		return failf(gofakes3.ErrNotImplemented, "a bucket's encryption can only be %s", aes256)
	}
	if !r.objects.Encrypted() {
		return errNotEncrypted
	}
	return r.reply(http.StatusOK)
}
