//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestATenantWorksOverTLSWithTheCLICurlAndNBDClients(t *testing.T) {
	need(t, "openssl", "curl", "nbdcopy", "nbdinfo", "qemu-img")
	s := newSite(t)
	s.sh(`mkdir pki; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test \
		-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out pki/ca-cert.pem; head -c 8M /dev/urandom > image`)
	s.flags = []string{
		"--listen", "127.0.0.1:0", "--nbd", "127.0.0.1:0", "--tls-cert", s.path("pki/ca-cert.pem"),
		"--tls-key", s.path("key.pem"),
	}
	s.start()
	status := must(s.GetStatus(t.Context(), &coppicev1.GetStatusRequest{}))
	control, blocks := status.GetControlAddress(), status.GetNbdAddress()
	token := s.sh("coppice tenant create acme > /dev/null; coppice --tenant acme token create 2> /dev/null")
	remote := fmt.Sprintf("coppice --data /nowhere --server https://%s --ca pki/ca-cert.pem --token %s", control, token)
	s.sh("%[1]s create vm --from image; %[1]s export vm back; cmp image back", remote)
	s.sh(`curl --fail --cacert pki/ca-cert.pem -H 'Authorization: Bearer %s' --json '{"disk": "vm", "name": "c"}' \
		https://%s/coppice.v1.DiskService/CreateCheckpoint`, token, control)
	s.fails(strings.Replace(remote, "--ca pki/ca-cert.pem", "", 1)+" ls", "cannot trust the server")
	s.fails(strings.Replace(remote, "https:", "http:", 1)+" ls", "whether it uses TLS")

	forDisk := s.sh("%s token create --disk vm 2> /dev/null", remote)
	uri := fmt.Sprintf("'nbds://%s/%s/vm?tls-certificates=pki'", blocks, forDisk)
	host, port, _ := strings.Cut(blocks, ":")
	s.sh(`qemu-img convert -n --object tls-creds-x509,id=tls,endpoint=client,dir=pki --target-image-opts key.pem \
		driver=nbd,host=%s,port=%s,export=%s/vm,tls-creds=tls`, host, port, forDisk)
	s.sh("nbdcopy %s copy; cmp -n 200 copy key.pem; nbdcopy '%s' - | cmp - copy", uri, s.NBD("acme/vm"))
	s.fails(fmt.Sprintf("nbdinfo nbd://%s/%s/vm", blocks, forDisk), "TLS")

	s.sh("coppice --tenant acme mount vm@c saved; coppice create vm; coppice rm vm")
	s.restart()
	s.sh("cmp image saved/disk.img; coppice tenant rm acme --force; ! mountpoint -q saved")
	require.NotContains(t, s.log(), token)
}
