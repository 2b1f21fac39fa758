// Package e2bkey spells tokens as the API keys that E2B's SDKs require.
package e2bkey

import (
	"encoding/hex"
	"strings"
)

const prefix = "e2b_"

// Of returns a token's API key.
func Of(token string) string { return prefix + hex.EncodeToString([]byte(token)) }

// Token returns the token that an API key spells. It returns any other text as it is.
func Token(key string) string {
	digits, isKey := strings.CutPrefix(strings.TrimSpace(key), prefix)
	if token, err := hex.DecodeString(digits); isKey && err == nil {
		return string(token)
	}
	return key
}
