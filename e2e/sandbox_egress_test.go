//go:build e2e

package e2e

import (
	"bytes"
	"crypto/rand"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAGuestReachesOnlyWhatIsAllowedAndNeverHasTheSecret(t *testing.T) {
	var seen atomic.Value
	allowed := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen.Store(r.Header.Get("Authorization"))
		_, _ = fmt.Fprint(w, "you sent ", r.Header.Get("Authorization"))
		_ = http.NewResponseController(w).Flush()
		if r.URL.Path == "/endless" {
			<-r.Context().Done()
		}
	}))
	defer allowed.Close()
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("the guest reached another server")
	}))
	defer other.Close()

	s := newSite(t)
	require.NoError(t,
		os.WriteFile(s.path("upstream.pem"),
			pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: allowed.Certificate().Raw}), 0o644))
	t.Setenv("SSL_CERT_FILE", s.path("upstream.pem"))
	s.start()
	m, first, second := s.onQEMU(), rand.Text(), rand.Text()
	s.install("image", "busybox", "curl")
	m.prelude += fmt.Sprintf("allowed=%s other=%s; get() { x box curl -fsSN --noproxy none \"$@\"; }\n",
		allowed.URL, other.URL)
	m.sh(`mkdir image/{bin,root}
		for applet in sh cat ip pidof sleep; do ln -s /usr/bin/busybox image/bin/$applet; done
		tar -cf image.tar -C image .
		mkdir tree; tar -xpf image.tar -C tree --numeric-owner; mkfs.ext4 -q -d tree root.img 256M
		coppice create base --from root.img
		mk box --from base --device virtio-rng-pci --session-limit 1h
		refused 403 get $allowed; sb egress box --allow $allowed; refused 'certificate' get $allowed
		refused 403 get $other`)
	require.Equal(t, "you sent", m.sh("get --insecure $allowed"), "a tunnel is not opened up")
	require.Regexp(t, vmmUser, m.sh("vm_users"), "a device does not make QEMU root")
	m.sh(`refused 'access denied' get --insecure --connect-to ::${allowed#https://} https://other.example
		coppice sandbox egress box | grep 'names "other.example"'`)
	require.Equal(t, "198.18.0.0/30 dev eth0 scope link  src 198.18.0.2", m.sh("x box ip route"))
	m.sh(`refused "onnect" x box curl -sS --noproxy '\*' $other
		refused "onnect" x box curl -sS --noproxy '\*' ${other/127.0.0.1/198.18.0.1}`)

	t.Log("the server sees the secret, which can be rotated")
	var replies string
	for _, secret := range []string{first, second} {
		replies += m.sh(
			`printf '\xef\xbb\xbfAuthorization: Bearer %s\r\n' | coppice sandbox egress box --secret $allowed --json`,
			secret)
		require.Equal(t, "you sent Bearer "+strings.Repeat("*", len(secret)), m.sh("get $allowed"))
		require.Equal(t, "Bearer "+secret, seen.Load())
	}

	t.Log("a change of rules, or a pause, ends a connection")
	m.sh(`get $allowed/endless > out 2>&1 & until grep -q sent out; do sleep 0.1; done
		sb egress box --revoke-all; ! wait $! || false; refused 403 get $allowed; sb egress box --allow $allowed`)
	replies += m.sh("coppice sandbox egress box; coppice sandbox ls --json")
	require.Contains(t, replies, "a connection was closed, since the rules have changed")
	require.Regexp(t, `msg=egress sandbox=box tenant=default target=`+other.Listener.Addr().String()+` allowed=false`,
		s.log())
	m.sh(`x box "curl -sN --noproxy none $allowed/endless > /marker &"
		until x box cat /marker | grep -q sent; do sleep 0.1; done
		sb pause box; sb resume box; x box 'while pidof curl; do sleep 0.1; done'; get $allowed; sb pause box`)

	t.Log("the secret is nowhere but in its own file")
	m.sh("coppice export box disk; coppice export %s memory; coppice --tenant coppice-sandboxes export records "+
		"records.tar", m.status("box").MachineDisk)
	memory := must(os.ReadFile(s.path("memory")))
	require.True(t, bytes.Contains(memory, []byte("you sent Bearer ***")), "the search would find it")
	for _, content := range [][]byte{
		memory, must(os.ReadFile(s.path("disk"))), must(os.ReadFile(s.path("records.tar"))), []byte(s.log() + replies),
	} {
		require.False(t, bytes.Contains(content, []byte(first)) || bytes.Contains(content, []byte(second)))
	}
	// A flush may rename a file while grep looks for it.
	require.Regexp(t, `^600 data/sandboxes/secrets/\w+$`,
		m.sh("stat -c '%%a %%n' $(grep -rls -e %s -e %s data)", first, second))

	t.Log("so is the proxy's key, even where release 1 had put it among the records")
	const recordsHaveNoKey = `coppice --tenant coppice-sandboxes export records - | grep -c 'PRIVATE KEY' || :`
	require.Equal(t, "0", m.sh(recordsHaveNoKey))
	s.stop()
	m.sh("mv data/sandboxes/authority.pem old.pem")
	s.flags = []string{"--vmm-as-root"}
	s.start()
	m.sh(`mkdir records; coppice --tenant coppice-sandboxes mount records records; cp old.pem records/authority.pem
		coppice unmount records; sb resume box; get $allowed; cmp old.pem data/sandboxes/authority.pem`)
	require.Equal(t, "0", m.sh(recordsHaveNoKey))
	require.Equal(t, "0", m.sh("vm_users"), "an administrator asked for that")
}
