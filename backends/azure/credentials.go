package azure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"github.com/coppicefs/coppice/backends"
)

func (c Config) variable(name string) string {
	if c.Credentials != nil {
		return c.Credentials[name]
	}
	return os.Getenv(name)
}

// connect uses the first of these that is set: a connection string, an account's key, a SAS token, or an identity.
func (c Config) connect(options *container.ClientOptions) (*container.Client, error) {
	if connection := c.variable("AZURE_STORAGE_CONNECTION_STRING"); connection != "" && !c.Anonymous {
		if c.Endpoint != "" {
			connection = strings.TrimRight(connection, ";") + ";BlobEndpoint=" + c.Endpoint
		}
		return container.NewClientFromConnectionString(connection, c.Container, options)
	}
	account, key := cmp.Or(c.Account, c.variable("AZURE_STORAGE_ACCOUNT")), c.variable("AZURE_STORAGE_KEY")
	if account == "" && (c.Endpoint == "" || key != "" && !c.Anonymous) {
		return nil, errors.New("add ?account=, or set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING")
	}
	address := strings.TrimSuffix(cmp.Or(c.Endpoint, "https://"+account+".blob.core.windows.net"), "/") +
		"/" + c.Container
	switch token := strings.TrimPrefix(c.variable("AZURE_STORAGE_SAS_TOKEN"), "?"); {
	case c.Anonymous:
		return container.NewClientWithNoCredential(address, options)
	case key != "":
		credential, err := container.NewSharedKeyCredential(account, key)
		if err != nil {
			return nil, errors.New("AZURE_STORAGE_KEY is not base64")
		}
		return container.NewClientWithSharedKeyCredential(address, credential, options)
	case token != "":
		return container.NewClientWithNoCredential(address+"?"+token, options)
	}
	identity, err := c.identity()
	if err != nil {
		return nil, err
	}
	return container.NewClient(address, &explained{source: identity}, options)
}

// identity returns the SDK's whole chain, or else the one identity that Config.Credentials describe.
func (c Config) identity() (azcore.TokenCredential, error) {
	v := c.Credentials
	tenant, client := v["AZURE_TENANT_ID"], v["AZURE_CLIENT_ID"]
	switch {
	case v == nil:
		return azidentity.NewDefaultAzureCredential(nil)
	case client == "":
		return nil, errors.New("the credentials must set AZURE_STORAGE_KEY, AZURE_STORAGE_CONNECTION_STRING, " +
			"AZURE_STORAGE_SAS_TOKEN or AZURE_CLIENT_ID")
	case v["AZURE_CLIENT_SECRET"] != "":
		return azidentity.NewClientSecretCredential(tenant, client, v["AZURE_CLIENT_SECRET"], nil)
	case v["AZURE_FEDERATED_TOKEN_FILE"] != "":
		return azidentity.NewWorkloadIdentityCredential(&azidentity.WorkloadIdentityCredentialOptions{
			TenantID: tenant, ClientID: client, TokenFilePath: v["AZURE_FEDERATED_TOKEN_FILE"],
		})
	case v["AZURE_CLIENT_CERTIFICATE_PATH"] != "":
		content, err := os.ReadFile(v["AZURE_CLIENT_CERTIFICATE_PATH"])
		if err != nil {
			return nil, err
		}
		certificates, key, err := azidentity.ParseCertificates(content, []byte(v["AZURE_CLIENT_CERTIFICATE_PASSWORD"]))
		if err != nil {
			return nil, err
		}
		return azidentity.NewClientCertificateCredential(tenant, client, certificates, key, nil)
	}
	return azidentity.NewManagedIdentityCredential(&azidentity.ManagedIdentityCredentialOptions{
		ID: azidentity.ClientID(client),
	})
}

// explained is an identity that says what to do if it has never given a token.
type explained struct {
	source azcore.TokenCredential
	worked atomic.Bool
}

// credentialsError is a failure that has been classified already.
type credentialsError struct{ error }

// GetToken is part of azcore.TokenCredential.
func (e *explained) GetToken(ctx context.Context, opts policy.TokenRequestOptions) (azcore.AccessToken, error) {
	token, err := e.source.GetToken(ctx, opts)
	_, wasAsked := errors.AsType[*azidentity.AuthenticationFailedError](err)
	if err == nil {
		e.worked.Store(true)
	} else if !e.worked.Load() && !wasAsked && ctx.Err() == nil {
		err = credentialsError{fmt.Errorf("%w: the server has no Azure credentials; start it from a shell that has "+
			"them, or add ?anonymous=true for a public container", backends.ErrNoCredentials)}
	}
	return token, err
}
