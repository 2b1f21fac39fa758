package node

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCredentialsAreReadAsPeopleTypeThem(t *testing.T) {
	read := func(text string) (string, error) {
		path := filepath.Join(t.TempDir(), "credentials")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		credentials, err := readCredentials(path)
		return credentials["SECRET"], err
	}
	for text, want := range map[string]string{
		"\uFEFFSECRET=a/b+c=\r\n":       "a/b+c=",
		"secret = abc":                  "abc",
		"secret=other\nSECRET=abc":      "abc",
		"export SECRET='pa$SWORD'":      "pa$SWORD",
		`SECRET=pa\$SWORD`:              "pa$SWORD",
		"SECRET=abc # from $HOME":       "abc",
		"FIRST=abc\nSECRET=${FIRST}def": "abcdef",
	} {
		got, err := read(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{"SECRET=pa$SWORD", `SECRET="pa$SWORD"`, "A=b\nexport SECRET = $SWORD"} {
		_, err := read(text)
		require.ErrorContains(t, err, "the value of SECRET has a $", text)
		require.NotContains(t, err.Error(), "SWORD")
	}
}
