package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strings"

	"github.com/joho/godotenv"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/server/secretfile"
)

// ReadKey returns the key in a file. With no file, there is no key.
func ReadKey(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	key, err := secretfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("read the key: %w", err)
	}
	if len(key) < engine.MinKey {
		return nil, fmt.Errorf("the key in %s must be at least %d bytes; make one with: openssl rand -hex 32",
			path, engine.MinKey)
	}
	return key, nil
}

func readCredentials(path string) (backends.Credentials, error) {
	if path == "" {
		return nil, nil
	}
	content, err := secretfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("read the credentials: %w", err)
	}
	variables, err := godotenv.UnmarshalBytes(content)
	if err != nil { // The parser's error may quote a secret, so it is left out.
		return nil, fmt.Errorf("%s must be lines of NAME=value, such as AWS_ACCESS_KEY_ID=AKIA123", path)
	}
	for _, use := range variableUse.FindAllSubmatch(content, -1) {
		if _, defined := variables[string(use[2])]; !defined {
			return nil, fmt.Errorf("in %s, the value of %s has a $ that names no variable; put it in single quotes",
				path, use[1])
		}
	}
	credentials := backends.Credentials{}
	for name, value := range variables {
		upper := strings.ToUpper(name) // The AWS command's own files have them in lower case.
		if _, repeated := variables[upper]; name == upper || !repeated {
			credentials[upper] = value
		}
	}
	return credentials, nil
}

// variableUse matches a line whose value refers to a variable. If the file does not define that, godotenv would
// silently cut it out of the secret.
var variableUse = regexp.MustCompile(
	`(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*[=:][ \t]*"?(?:[^'\s\\$]|\\.)*\$\{?([A-Z0-9_]+)`)

// tenantPolicy gives up sooner than the policy for the server's bucket, since one tenant's bucket holds up the cleaning
// of the others.
var tenantPolicy = backends.Policy{Attempts: 4}

func (n *node) openTenantBucket(b engine.TenantBucket) (opened engine.OpenedBucket, err error) {
	credentials, err := readCredentials(b.CredentialsFile)
	if err != nil {
		return opened, err
	}
	if opened.Key, err = ReadKey(b.KeyFile); err != nil {
		return opened, err
	}
	opened.OldKey, err = ReadKey(b.OldKeyFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // The old key is needed only once, so its file may be gone.
		return opened, err
	}
	if opened.Key == nil && opened.OldKey != nil {
		return opened, errors.New("a tenant's store cannot stop being encrypted")
	}
	if folder, inside := bucketspec.Inside(n.config.DataDir, b.URL); inside {
		return opened, fmt.Errorf("%s is inside the data directory; put the tenant's bucket elsewhere", folder)
	}
	opened.Bucket, err = n.config.OpenBucket(context.Background(), b.URL, credentials,
		n.metrics.Observing("tenant", tenantPolicy))
	return opened, err
}
