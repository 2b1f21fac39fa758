//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// fleetSite is a fleet on loopback, with TLS. The single servers "one" and "two" are in the regions eu and us, and the
// first holds the directory. The nodes a, b and c are a cluster in eu, and "stranger" has another fleet key.
type fleetSite struct {
	*clusterSite
	ports map[string]fleetPorts
}

type fleetPorts struct{ control, s3, nbd, e2b string }

// startFleet starts some nodes, and joins "one" and "two".
func startFleet(t *testing.T, names ...string) *fleetSite {
	f := &fleetSite{&clusterSite{site: newSite(t), nodes: map[string]*launch.Server{}}, map[string]fleetPorts{}}
	free := must(launch.FreeAddresses(4 * len(names)))
	for i, name := range names {
		f.ports[name] = fleetPorts{free[4*i], free[4*i+1], free[4*i+2], free[4*i+3]}
	}
	t.Cleanup(func() {
		for name := range f.nodes {
			f.kill(name)
		}
		for _, name := range names {
			if t.Failed() {
				t.Logf("%s's log:\n%s", name, f.sh("grep -sv msg=changed %s.log | tail -20 || true", name))
			}
		}
	})
	f.sh(`mkdir pki {one,two,three,stranger}.bucket
		for key in fleet cluster other; do openssl rand -hex 32 > $key.key; done
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test \
			-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out pki/ca-cert.pem`)
	f.start(names...)
	f.sh("coppice --data one fleet add one=%s; coppice --data one fleet add two=%s", f.url("one"), f.url("two"))
	return f
}

func (f *fleetSite) url(node string) string { return "https://" + f.ports[node].control }

func (f *fleetSite) start(nodes ...string) {
	for _, node := range nodes {
		p, key, region, bucket := f.ports[node], "fleet.key", "eu", node
		flags := []string{
			"--listen", p.control, "--s3", p.s3, "--nbd", p.nbd, "--e2b", p.e2b, "--s3-domain", node + ".example",
			"--tls-cert", f.path("pki/ca-cert.pem"), "--tls-key", f.path("key.pem"),
		}
		switch node {
		case "two":
			region = "us"
		case "stranger":
			key = "other.key"
		case "a", "b", "c":
			bucket = "three"
			flags = append(flags, "--node", node, "--zone", "zone-"+node, "--cluster-key-file", f.path("cluster.key"),
				"--peers", fmt.Sprintf("a=%s,b=%s,c=%s", f.url("a"), f.url("b"), f.url("c")))
		}
		flags = append(flags,
			"--fleet-key-file", f.path(key), "--region", region, "--bucket", "file://"+f.path(bucket+".bucket"))
		f.nodes[node] = must(launch.Spawn([]string{"env", f.mark()}, filepath.Join(binDir, "coppice"), f.path(node),
			f.path(node+".log"), flags...))
	}
	for _, node := range nodes {
		require.NoError(f.t, f.nodes[node].Await())
	}
}

// fleetToken is a token in each of its forms.
type fleetToken struct {
	keyPair
	Token string
}

func (f *fleetSite) newToken(flags string) (token fleetToken) {
	require.NoError(f.t, json.Unmarshal([]byte(f.sh("coppice --data one token create --json %s", flags)), &token))
	return token
}

// through returns shell functions and variables for each surface of a node.
func (f *fleetSite) through(node string, token fleetToken) string {
	p := f.ports[node]
	return fmt.Sprintf(`export COPPICE_SERVER=https://%[1]s COPPICE_TOKEN=%[4]s COPPICE_CA=$PWD/pki/ca-cert.pem
		get() { curl -sS --cacert $COPPICE_CA "$@"; }
		call() { get -H "Authorization: Bearer $COPPICE_TOKEN" --json "$2" "${@:3}" $COPPICE_SERVER/coppice.v1.$1; }
		s3() { get --fail-with-body --aws-sigv4 aws:amz:any:s3 -u %[5]s${S3_TENANT:-}:%[6]s \
			-H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "${@:2}" https://%[2]s/$1; }
		nbd() { echo "nbds://%[3]s/$COPPICE_TOKEN/$1?tls-certificates=pki"; }
		python() { PYTHONPATH=%[7]s PYTHONDONTWRITEBYTECODE=1 python3 "$@"; }
		`, p.control, p.s3, p.nbd, token.Token, token.Access, token.Secret, must(filepath.Abs("../sdk/python/src")))
}

func TestAnyNodeOfAFleetServesAnyTenantThroughMovesAndOutages(t *testing.T) {
	need(t, "openssl", "curl", "nbdcopy", "git", "sqlite3", "python3")
	f := startFleet(t, "one", "two", "a", "b", "c", "stranger")
	f.sh("coppice --data one fleet add three=%s,%s,%s", f.url("a"), f.url("b"), f.url("c"))
	f.sh(`coppice --data one tenant create acme --cluster three; coppice --data a tenant create us --cluster two
		coppice --data two tenant create private --cluster one --region eu; head -c 3M /dev/urandom > image`)
	acme, admin := f.newToken("--tenant acme"), f.newToken("--admin")
	us, private := f.newToken("--tenant us"), f.newToken("--tenant private")
	follower := without(f.await(founders...))[0]

	t.Log("a node with another key cannot join, and both ends say why")
	f.sh(`! coppice --data one fleet add stranger=%s 2> error; grep -- --fleet-key-file error
		grep 'different fleet key' one.log; grep 'different fleet key' stranger.log`, f.url("stranger"))

	t.Log("each surface works through a single server to a cluster, and through a follower to a single server")
	tokens := map[string]fleetToken{"acme": acme, "us": us}
	for tenant, node := range map[string]string{"acme": "two", "us": follower} {
		f.sh(`%s coppice create vm --from image; coppice export vm back; cmp image back; rm back; coppice create work
			nbdcopy --flush key.pem "$(nbd vm)"; nbdcopy "$(nbd vm)" copy; cmp -n 200 key.pem copy
			s3 work/large -T image; s3 work/small -T key.pem; s3 work/large | cmp - image
			s3 small -H 'Host: work.%s.example' | cmp - key.pem
			call DiskService/CreateCheckpoint '{"disk": "vm"}' -i | grep -i '^coppice-route: https'
			! COPPICE_TOKEN=${COPPICE_TOKEN}x call DiskService/ListDisks {} -i | grep -i coppice-route || exit
			python -c 'import coppicefs; c = coppicefs.connect(); c.disk("work").write("py", "1")
assert c.disk("work").read_text("py") == "1" and c._transport._route'
			COPPICE_TO_TOKEN=$COPPICE_TOKEN coppice --token %s --tenant %s push work --as pushed \
				--to $COPPICE_SERVER --to-ca $COPPICE_CA
			s3 pushed/large | cmp - image`, f.through(node, tokens[tenant]), node, admin.Token, tenant)
	}

	t.Log("an administrator and the operator reach any tenant, and its cluster's log names them")
	f.sh(`%s coppice --tenant us create by-admin; S3_TENANT=.us s3 work/small | cmp - key.pem
		nbdcopy "$(nbd us/vm)" copy; cmp -n 200 key.pem copy; unset COPPICE_SERVER COPPICE_TOKEN
		coppice --data one --tenant us create by-operator; nbdcopy '%s' - | cmp - copy
		grep 'by-admin.*by="token %s" from=127' two.log
		grep 'by-operator.*by="the operator" from="the socket of' two.log`,
		f.through(follower, admin), f.nodes["one"].NBD("us/vm"), strings.Split(admin.Token, "_")[1])
	f.fails(f.through("one", acme)+"coppice --tenant us ls", "only an administrator")

	t.Log("a node in an excluded region redirects or refuses")
	f.sh(`%s coppice create vm --from image; coppice create work; coppice mount work private; echo 1 > private/f
		coppice unmount private; python -c 'import coppicefs; coppicefs.connect().disk("work").write("py", b"1")'
		call DiskService/ListDisks {} -i > answer; grep '^HTTP.* 307' answer; grep -i '^location: %s/' answer
		COPPICE_TOKEN=${COPPICE_TOKEN}x call DiskService/ListDisks {} -i > answer; grep '^HTTP.* 401' answer
		! grep %[2]s answer || exit
		[ $(s3 work/key -T image -H 'Expect: 100-continue' -o answer -w '%%{size_upload}') = 0 ]; grep excludes answer
		! nbdcopy "$(nbd vm)" copy || exit`, f.through("two", private), f.url("one"))

	t.Log("git, SQLite, a device and the server's own mount work through a move there and back")
	f.sh(`coppice --data two --tenant acme mount pushed own; %s coppice mount work m; coppice attach vm > device
		git init -q m/repo; sqlite3 m/db 'create table t(round, body)'`, f.through("one", acme))
	t.Cleanup(func() {
		f.sh("coppice unmount --force m || true; coppice detach --force $(cat device) || true")
	})
	held := f.open("m/held", os.O_RDWR|os.O_CREATE)
	must(held.WriteString("opened before, "))
	require.NoError(t, unix.Flock(int(held.Fd()), unix.LOCK_EX))
	rounds := f.meanwhile(f.through("one", acme)+`
		call DiskService/CreateCheckpoint '{"disk": "pushed"}' --fail-with-body
		s3 pushed/small | cmp - key.pem; echo $round >> own/log
		dd if=image of=$(cat device) count=9 conv=fsync status=none
		cd m/repo; head -c 50000 /dev/urandom > file-$round; git add .; git commit -qm $round
		sqlite3 ../db "insert into t values($round, randomblob(20000))"`, func() {
		f.sh("coppice --data one tenant move acme two; sleep 0.5; coppice --data one tenant move acme three; sleep 0.5")
	})
	must(held.WriteString("and written after"))
	f.sh("coppice --data two --tenant acme mount work again")
	require.Equal(t, "opened before, and written after\n"+rounds+"\nok\n"+rounds+"\n"+rounds,
		f.sh(`! flock -n again/held true || exit
		cat again/held; echo
		git -C again/repo fsck --strict --no-dangling; git -C again/repo rev-list --count HEAD
		sqlite3 again/db 'pragma integrity_check; select count(distinct round) from t'; wc -l < own/log
		cmp -n 4608 image $(cat device)`))
	f.sh("coppice --data two unmount again; coppice --data two unmount own")
	require.NoError(t, held.Close())

	t.Log("revoking an administrator's token ends its session on another cluster")
	f.sh(`%s coppice --tenant us mount by-admin by-admin; ls by-admin; unset COPPICE_SERVER COPPICE_TOKEN
		coppice --data one token revoke %s; timeout 60 sh -c 'while touch by-admin/f; do sleep 0.05; done'
		coppice unmount --force by-admin || ! mountpoint -q by-admin`, f.through("two", admin), admin.Token)

	t.Log("with the directory's cluster down, the others go on serving and routing, through a restart too")
	f.kill("one")
	f.kill("two")
	f.start("two")
	f.sh("echo after > m/after; sync m/after; %s s3 work/after | grep after; coppice ls", f.through("two", acme))
	f.sh("%s s3 work/small | cmp - key.pem; coppice branch work later", f.through(follower, us))
	f.fails(f.through(follower, private)+"coppice ls", "try again")
}

func TestASandboxIsReachedThroughAnotherCluster(t *testing.T) {
	t.Parallel()
	need(t, "openssl", "curl", "python3")
	f := startFleet(t, "one", "two")
	f.sh("coppice --data one tenant create acme --cluster two")
	acme, m := f.newToken("--tenant acme"), f.onQEMU()
	m.prelude += f.through("one", acme) +
		fmt.Sprintf("E2B=https://%s KEY='X-API-Key: %s'\n", f.ports["one"].e2b, acme.Token)
	m.sh(`coppice create root --from %s/rootfs.img
		(unset COPPICE_SERVER COPPICE_TOKEN; mk box --data one --tenant acme --from root --public-ports)
		x box 'echo hello > /tmp/index.html; httpd -p 127.0.0.1:8000 -h /tmp'
		get -f -H 'Host: 8000-'$(call SandboxService/GetSandbox '{"name": "box"}' |
			python -c 'import json, sys; print(json.load(sys.stdin)["sandbox"]["id"])').localhost $E2B | grep hello
		get -f -H "$KEY" --json {} $E2B/sandboxes/box/connect |
			python -c 'import json, sys; print(json.load(sys.stdin)["envdAccessToken"])' > access
		get -f -H 'E2b-Sandbox-Id: box' -H "X-Access-Token: $(cat access)" $E2B/files?path=/tmp/index.html | grep hello
		get -f -H 'Host: 8000-box.localhost' -H "E2b-Traffic-Access-Token: $COPPICE_TOKEN" $E2B | grep hello
		sb stop box`, guestDir)
}
