package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/credentials/stscreds"
	"github.com/aws/aws-sdk-go-v2/service/sts"

	"github.com/coppicefs/coppice/backends"
)

// settings returns the SDK's settings for the bucket, from the process's environment or from Config.Credentials.
func (c Config) settings(ctx context.Context, transport aws.HTTPClient) (settings aws.Config, err error) {
	if c.Credentials == nil {
		settings, err = load(ctx, config.WithRegion(c.Region), config.WithHTTPClient(transport))
	} else {
		settings, err = c.namedSettings(ctx, transport)
	}
	if c.Anonymous {
		settings.Credentials = aws.AnonymousCredentials{}
	} else {
		settings.Credentials = &explained{source: settings.Credentials}
	}
	return settings, err
}

func load(ctx context.Context, options ...func(*config.LoadOptions) error) (aws.Config, error) {
	settings, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil {
		return settings, fmt.Errorf("read the AWS settings: %w", err)
	}
	return settings, nil
}

// namedSettings takes keys or a profile from Config.Credentials, and then any role to assume.
func (c Config) namedSettings(ctx context.Context, transport aws.HTTPClient) (aws.Config, error) {
	v := c.Credentials
	settings := aws.Config{
		Region: cmp.Or(c.Region, v["AWS_REGION"], v["AWS_DEFAULT_REGION"]), HTTPClient: transport,
		BaseEndpoint: optional(cmp.Or(v["AWS_ENDPOINT_URL_S3"], v["AWS_ENDPOINT_URL"])),
	}
	id, secret, role := v["AWS_ACCESS_KEY_ID"], v["AWS_SECRET_ACCESS_KEY"], v["AWS_ROLE_ARN"]
	switch {
	case id != "" && secret != "":
		settings.Credentials = credentials.NewStaticCredentialsProvider(id, secret, v["AWS_SESSION_TOKEN"])
	case id != "" || secret != "" || v["AWS_PROFILE"] == "" && role == "" && !c.Anonymous:
		return settings, errors.New("the credentials must set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, " +
			"or AWS_PROFILE, or AWS_ROLE_ARN")
	default: // A role with no profile is assumed with the process's own credentials.
		options := []func(*config.LoadOptions) error{
			config.WithHTTPClient(transport), config.WithSharedConfigProfile(v["AWS_PROFILE"]),
		}
		if file := v["AWS_CONFIG_FILE"]; file != "" {
			options = append(options, config.WithSharedConfigFiles([]string{file}))
		}
		if file := v["AWS_SHARED_CREDENTIALS_FILE"]; file != "" {
			options = append(options, config.WithSharedCredentialsFiles([]string{file}))
		}
		shared, err := load(ctx, options...)
		if err != nil {
			return settings, err
		}
		settings.Credentials, settings.Region = shared.Credentials, cmp.Or(settings.Region, shared.Region)
	}
	if role != "" {
		settings.Credentials = aws.NewCredentialsCache(assumeRole(settings, v))
	}
	return settings, nil
}

func assumeRole(settings aws.Config, v backends.Credentials) aws.CredentialsProvider {
	client := sts.New(sts.Options{
		Region: cmp.Or(settings.Region, defaultRegion), Credentials: settings.Credentials,
		HTTPClient: settings.HTTPClient, Retryer: aws.NopRetryer{},
		BaseEndpoint: optional(cmp.Or(v["AWS_ENDPOINT_URL_STS"], v["AWS_ENDPOINT_URL"])),
	})
	role, session := v["AWS_ROLE_ARN"], cmp.Or(v["AWS_ROLE_SESSION_NAME"], "coppice")
	if file := v["AWS_WEB_IDENTITY_TOKEN_FILE"]; file != "" {
		return stscreds.NewWebIdentityRoleProvider(client, role, stscreds.IdentityTokenFile(file),
			func(o *stscreds.WebIdentityRoleOptions) { o.RoleSessionName = session })
	}
	return stscreds.NewAssumeRoleProvider(client, role, func(o *stscreds.AssumeRoleOptions) {
		o.RoleSessionName, o.ExternalID = session, optional(v["AWS_EXTERNAL_ID"])
	})
}

// explained is a source of credentials whose failures cannot be mistaken for those of S3.
type explained struct {
	source aws.CredentialsProvider
	worked atomic.Bool
}

// credentialsError is a failure that has been classified already.
type credentialsError struct{ error }

// Retrieve is part of aws.CredentialsProvider. A source that has worked before, and now does not answer, may work
// again.
func (e *explained) Retrieve(ctx context.Context) (aws.Credentials, error) {
	found, err := e.source.Retrieve(ctx)
	status := statusOf(err)
	switch {
	case err == nil:
		e.worked.Store(true)
		return found, nil
	case ctx.Err() != nil, status >= http.StatusInternalServerError, status == 0 && e.worked.Load():
		return found, credentialsError{fmt.Errorf("cannot get AWS credentials: %s", err.Error())}
	case e.worked.Load():
		return found, credentialsError{fmt.Errorf("%w, and cannot be renewed: %s", backends.ErrExpired, err.Error())}
	}
	return found, credentialsError{fmt.Errorf("%w: the server has no AWS credentials; start it from a shell that has "+
		"them, or add ?anonymous=true for a public bucket (%s)", backends.ErrNoCredentials, err.Error())}
}
