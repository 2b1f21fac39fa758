//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// These tests run clients that send more than the plainest requests, each with its default settings.

func servingS3WithAKey(t *testing.T, flags ...string) *s3Site {
	key := t.TempDir() + "/key"
	require.NoError(t, os.WriteFile(key, []byte(noise(32)+"."), 0o600))
	return servingS3(t, false, append(flags, "--key-file", key)...)
}

// node runs a script that has the JavaScript SDK's exports in sdk, and a client for the site in s3.
func (s *s3Site) node(script string) string {
	need(s.t, "node")
	require.NoError(s.t, os.WriteFile(s.path("client.cjs"), []byte(`
		const assert = require('node:assert');
		const sdk = {
			...require('@aws-sdk/client-s3'), ...require('@aws-sdk/lib-storage'),
			...require('@aws-sdk/s3-presigned-post'), ...require('@aws-sdk/s3-request-presigner'),
		};
		const s3 = new sdk.S3({region: 'us-east-1', forcePathStyle: true}), Bucket = 'work';
		(async () => {`+script+`})().finally(() => s3.destroy());`), 0o600))
	return s.sh("%s node --no-warnings client.cjs 2> node.log || { cat node.log; false; }", s.environment(s.keys("")))
}

func TestTheJavaScriptSDKWorks(t *testing.T) {
	s := servingS3WithAKey(t)
	s.node(`
		const stored = await s3.putObject({Bucket, Key: 'plain', Body: 'text', ServerSideEncryption: 'AES256'});
		assert.equal(stored.ServerSideEncryption, 'AES256');
		assert.equal(await (await s3.getObject({Bucket, Key: 'plain'})).Body.transformToString(), 'text');
		await new sdk.Upload({client: s3, params: {Bucket, Key: 'parts', Body: Buffer.alloc(12 << 20, 'x')}}).done();
		const url = await sdk.getSignedUrl(s3, new sdk.PutObjectCommand({Bucket, Key: 'presigned'}));
		assert.equal((await fetch(url, {method: 'PUT', body: 'uploaded'})).status, 200);
		const acl = await s3.getObjectAcl({Bucket, Key: 'plain'});
		assert.equal(acl.Grants[0].Permission, 'FULL_CONTROL');`)
	require.Equal(t, "uploaded 12582912", s.sh("echo $(cat work/presigned) $(stat -c %%s work/parts)"))
}

func TestABrowserUploadsToAPresignedURLAndThroughAForm(t *testing.T) {
	need(t, "chromium")
	s := servingS3(t, false)
	signed := s.node(`
		await s3.createBucket({Bucket: 'closed'});
		await s3.putBucketCors({Bucket: 'closed', CORSConfiguration: {
			CORSRules: [{AllowedOrigins: ['https://elsewhere.test'], AllowedMethods: ['PUT']}],
		}});
		const sign = Bucket => sdk.getSignedUrl(s3, new sdk.PutObjectCommand({Bucket, Key: 'put'}));
		console.log(JSON.stringify({
			open: await sign(Bucket), closed: await sign('closed'),
			form: await sdk.createPresignedPost(s3, {Bucket, Key: 'forms/${filename}'}),
		}));`)
	outcome := make(chan string, 1)
	page := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			outcome <- string(must(io.ReadAll(r.Body)))
			return
		}
		_, _ = fmt.Fprintf(w, `<!doctype html><meta charset="utf-8"><script type="module">
			const signed = %s, file = new File(['from a browser'], 'é.txt', {type: 'text/plain'});
			const form = new FormData();
			Object.entries({...signed.form.fields, file}).forEach(([name, value]) => form.append(name, value));
			const send = (url, method, body) =>
				fetch(url, {method, body}).then(r => r.status + ' ' + r.headers.has('ETag'), () => 'blocked');
			const outcomes = [send(signed.open, 'PUT', file), send(signed.form.url, 'POST', form),
				send(signed.closed, 'PUT', file)];
			fetch('/', {method: 'POST', body: (await Promise.all(outcomes)).join(', ')});
			</script>`, signed)
	}))
	defer page.Close()

	// Chromium has no sandbox for root. It resolves no name, so it reaches nothing but loopback.
	browser := s.command(`HOME=$PWD exec chromium --headless --no-sandbox --disable-gpu --user-data-dir=profile \
		--remote-debugging-pipe --no-first-run --no-proxy-server --disable-background-networking \
		--disable-component-update --disable-breakpad --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' ` +
		page.URL + " 3<&0 4> /dev/null")
	browser.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	must(browser.StdinPipe()) // The browser runs for as long as this is open.
	require.NoError(t, browser.Start())
	defer func() { _, _ = syscall.Kill(-browser.Process.Pid, syscall.SIGKILL), browser.Wait() }()
	select {
	case got := <-outcome:
		require.Equal(t, "200 true, 204 true, blocked", got)
	case <-time.After(3 * time.Minute):
		t.Fatal("the page reported nothing")
	}
	require.Equal(t, strings.Repeat("from a browser", 2), s.sh("cat work/put work/forms/é.txt"))
	require.Empty(t, s.sh("coppice mount closed closed > /dev/null; ls closed"))
}

func TestS3cmdWorks(t *testing.T) {
	need(t, "s3cmd", "aws")
	s := servingS3WithAKey(t)
	s.sh(`%s
		s3() { s3cmd -q -c s3cfg --no-ssl --host %[2]s --host-bucket %[2]s --multipart-chunk-size-mb 5 "$@"; }
		printf '[default]\nmultipart_copy_chunk_size_mb = 5\n' > s3cfg
		mkdir tree; echo text > tree/small; head -c 11M /dev/urandom > tree/large
		s3 sync --server-side-encryption tree/ s3://work/tree/; diff -r tree work/tree
		s3 expire s3://work --expiry-days 30 --expiry-prefix tree/
		aws s3api put-object-tagging --bucket work --key tree/large --tagging 'TagSet=[{Key=a,Value=b}]'
		s3 modify --add-header Cache-Control:no-cache s3://work/tree/large
		s3 cp s3://work/tree/large s3://work/copy
		s3 mv s3://work/copy s3://work/moved; cmp tree/large work/moved
		s3 setacl --acl-private s3://work/moved; s3 info s3://work/moved; s3 info s3://work
		s3 sync s3://work/tree/ back/; diff -r tree back`, s.environment(s.keys("")), s.address)
}

func TestArrowReadsAndWritesParquetThroughTheGatewayAndALinkedDisk(t *testing.T) {
	need(t, "python3")
	s := servingS3(t, false)
	s.sh(`%s mkdir bucket; coppice mount file://$PWD/bucket linked; python3 - <<-'END'
		import os, shutil
		import pyarrow, pyarrow.fs, pyarrow.parquet as parquet
		s3 = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
		table = pyarrow.table({"day": [i %% 2 for i in range(10**6)], "a": range(10**6), "b": range(10**6, 0, -1)})
		parquet.write_to_dataset(table, "work/table", partition_cols=["day"], filesystem=s3)
		shutil.copytree("work/table", "bucket/table")
		for path, filesystem in [("work/table", s3), ("linked/table", None)]:
		    found = parquet.read_table(path, columns=["a"], filters=[("day", "=", 1)], filesystem=filesystem)
		    assert found["a"].to_pylist() == list(range(1, 10**6, 2)), path
		END`, s.environment(s.keys("")))
}
