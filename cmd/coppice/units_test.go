package main

import (
	"encoding/json"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"
)

func TestSizesReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]size{
		"20GiB": 20 << 30, "20G": 20 << 30, "20 gb": 20 << 30, " 20\u00a0Gi ": 20 << 30, "1.5t": 3 << 39,
		".5k": 512, "4096": 4096, "512B": 512, "0": 0, "1e": 1 << 60,
		"20 gigabytes": 20 << 30, "1 Mebibyte": 1 << 20, "512 bytes": 512, "2 GBytes": 2 << 30, "1G\r\n": 1 << 30,
	} {
		var got size
		require.NoError(t, got.Set(text), text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{
		"", "G", "-1G", "1,5G", "1.2.3", "20 gigs", "1e3", "NaN", "2E", "99999999999999999999", "0.5", "1.000", "1 000",
	} {
		require.Error(t, new(size).Set(text), text)
	}
}

func TestDurationsReadAsPeopleTypeThem(t *testing.T) {
	var cases struct {
		Seconds map[string]float64
		Refused map[string]string
	}
	require.NoError(t, json.Unmarshal(must(os.ReadFile("../../sdk/python/tests/durations.json")), &cases))
	require.NotEmpty(t, cases.Seconds)
	require.NotEmpty(t, cases.Refused)
	for text, want := range cases.Seconds {
		var got duration
		require.NoError(t, got.Set(text), text)
		require.InDelta(t, want, got.Seconds(), 1e-10, text)
	}
	for text, message := range cases.Refused {
		require.ErrorContains(t, new(duration).Set(text), message, text)
	}
}

func TestEveryFlagThatTakesADurationReadsTheSameForms(t *testing.T) {
	var visit func(cmd *cobra.Command)
	visit = func(cmd *cobra.Command) {
		cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
			if f.Value.Type() == "duration" {
				require.NoError(t, f.Value.Set("30 days"), "%s --%s", cmd.CommandPath(), f.Name)
				require.ErrorContains(t, f.Value.Set("1M"), "ambiguous")
			}
		})
		for _, below := range cmd.Commands() {
			visit(below)
		}
	}
	visit(new(app).root())
}

func TestACertificateFileMayStartWithAByteOrderMark(t *testing.T) {
	const text = "-----BEGIN CERTIFICATE-----\r\nAAAA\r\n-----END CERTIFICATE-----\r\n"
	path := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(path, []byte("\uFEFF"+text), 0o600))
	block, _ := pem.Decode(must(readFile(path)))
	require.NotNil(t, block)
}
