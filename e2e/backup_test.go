//go:build e2e

package e2e

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// commandsUnder returns the blocks of shell commands under one heading of a page.
func commandsUnder(t *testing.T, page, heading string) (blocks []string) {
	_, section, found := strings.Cut(string(must(os.ReadFile(page))), "\n### "+heading+"\n")
	require.True(t, found, "%s has no heading %q", page, heading)
	section, _, _ = strings.Cut(section, "\n##")
	for _, match := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, match[1])
	}
	require.NotEmpty(t, blocks)
	return blocks
}

func TestTheManualsCommandsBackUpTestAndRestoreAStore(t *testing.T) {
	need(t, "rclone")
	const page = "../docs/operating.md"
	endpoint := "http://" + startMinIO(t).Address
	s := newSite(t)
	s.sh("head -c 32 /dev/urandom > key; head -c 3M /dev/urandom > large; mkdir tmp")
	s.flags = []string{"--bucket", "s3://bucket/store?endpoint=" + endpoint, "--key-file", s.path("key")}
	s.start()
	// The page leaves these to its reader.
	setting := `export TMPDIR=$PWD/tmp COPPICE_KEY_FILE=$PWD/key RCLONE_CONFIG=/dev/null RCLONE_CONFIG_S3_TYPE=s3 \
		RCLONE_CONFIG_S3_PROVIDER=Minio
		export RCLONE_CONFIG_S3_ENDPOINT=` + endpoint + ` RCLONE_CONFIG_S3_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID
		export RCLONE_CONFIG_S3_SECRET_ACCESS_KEY=$AWS_SECRET_ACCESS_KEY RCLONE_CONFIG_S3_REGION=us-east-1
		store=s3:bucket/store backup=$PWD/backup
		restored=s3:bucket/restored restored_url='s3://bucket/restored?endpoint=` + endpoint + `'
		`
	run := func(heading string) string {
		return s.sh("%s", setting+strings.Join(commandsUnder(t, page, heading), ""))
	}

	s.sh("coppice create work; coppice mount work work; echo first > work/file")
	run("Back up")
	wait := s.syncInALoop()
	s.sh("cp large work/; echo second > work/file; coppice gc --grace 0s")
	run("Back up")
	require.Contains(t, run("Test a backup"), "No damage in 1 disk")
	s.sh("echo third > work/file; coppice flush; touch stop")
	wait()
	s.stop()

	restore := s.command(setting + "export COPPICE_DATA=$PWD/new\n" + strings.Replace(
		strings.Join(commandsUnder(t, page, "Restore"), ""), "coppice serve", "exec coppice serve", 1))
	require.NoError(t, restore.Start())
	defer func() {
		require.NoError(t, restore.Process.Signal(os.Interrupt))
		require.NoError(t, restore.Wait())
	}()
	require.Equal(t, "second",
		s.sh(`export COPPICE_DATA=$PWD/new; until coppice status > /dev/null 2>&1; do kill -0 %d; sleep 0.1; done
		coppice export work back > /dev/null; cmp large back/large; cat back/file`, restore.Process.Pid))
}
