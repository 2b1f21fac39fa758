package s3

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnEndpointSaysWhatItsStoreCanDo(t *testing.T) {
	for endpoint, want := range map[string]store{
		"https://s3-fips.us-east-1.amazonaws.com": {amazon: true, pathStyle: true},
		"https://t3.storage.dev":                  {},
		"https://amazonaws.com.example.org":       {pathStyle: true},
	} {
		got, err := identify(Config{}, &endpoint)
		require.NoError(t, err)
		require.Equal(t, want, got, endpoint)
		got, err = identify(Config{Addressing: "virtual"}, &endpoint)
		require.NoError(t, err)
		require.False(t, got.pathStyle)
	}
}
