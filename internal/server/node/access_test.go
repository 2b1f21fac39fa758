package node

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/dir"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/bucketspec"
	"github.com/coppicefs/coppice/internal/host/remote"
	"github.com/coppicefs/coppice/internal/server/sandbox"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// site is a node on loopback. Its tenant "victim" has the block disks "secret", with the checkpoint
// "hidden", and "other". The tenant "neighbour" has none.
type site struct {
	t                *testing.T
	dir, logFile     string
	control, nbd, s3 string
	e2b              string
	victim, admin    *client.Client
	owner, tokenID   string // one of the victim's tokens
	uploadID         string
}

// openFolder opens only file: URLs, since the cloud SDKs take minutes to build for the race detector.
func openFolder(
	_ context.Context, url string, _ backends.Credentials, p backends.Policy,
) (*backends.ReliableOrigin, error) {
	parsed, _, err := bucketspec.Parse(url)
	if err != nil {
		return nil, err
	}
	if parsed.Scheme != "file" {
		return nil, fmt.Errorf("these tests cannot open %s", url)
	}
	folder, err := dir.Open(parsed.Path)
	if err != nil {
		return nil, err
	}
	return backends.NewReliableOrigin(folder, p), nil
}

// startNode returns a site that is still empty.
func startNode(t *testing.T, fleet *Fleet) *site {
	s, ready, done := &site{t: t, dir: t.TempDir(), logFile: t.TempDir() + "/log"}, make(chan struct{}),
		make(chan error, 1)
	log := must(os.Create(s.logFile))
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		done <- Run(ctx, Config{
			DataDir: s.dir,
			Network: Network{
				Control: "127.0.0.1:0", NBD: "127.0.0.1:0", S3: "127.0.0.1:0", MetricsToken: []byte(metricsToken),
				E2B: "127.0.0.1:0",
			},
			Fleet:      fleet,
			OpenBucket: openFolder,
			Sandboxes:  &sandbox.Options{},
			Log:        slog.New(slog.NewTextHandler(log, nil)),
			Ready:      func() { close(ready) },
		})
	}()
	t.Cleanup(func() {
		stop()
		require.NoError(t, errors.Join(<-done, log.Close()))
	})
	<-ready

	s.admin, s.victim = s.client(client.Options{DataDir: s.dir}),
		s.client(client.Options{DataDir: s.dir, Tenant: "victim"})
	status := must(s.admin.GetStatus(ctx, &coppicev1.GetStatusRequest{}))
	s.control, s.nbd, s.s3 = "http://"+status.GetControlAddress(), status.GetNbdAddress(), "http://"+
		status.GetS3Address()
	s.e2b = status.GetE2BAddress()
	return s
}

func newSite(t *testing.T) *site { return startNode(t, nil).fill() }

func (s *site) fill() *site {
	ctx := s.t.Context()
	for _, name := range []string{"victim", "neighbour"} {
		must(s.admin.CreateTenant(ctx, &coppicev1.CreateTenantRequest{Name: name}))
	}
	for _, name := range []string{"secret", "other"} {
		must(s.victim.CreateDisk(ctx, &coppicev1.CreateDiskRequest{Name: name, Kind: "block", Size: 64 << 20}))
	}
	must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: "secret", Name: "hidden"}))
	for _, name := range []string{"to-restore", "to-purge"} {
		must(s.victim.CreateCheckpoint(ctx, &coppicev1.CreateCheckpointRequest{Disk: "secret", Name: name}))
		must(s.victim.Remove(ctx, &coppicev1.RemoveRequest{Ref: "secret@" + name}))
	}
	owner := s.token("victim", &coppicev1.CreateTokenRequest{})
	s.owner, s.tokenID = owner.GetSecret(), owner.GetToken().GetId()
	s.fillBucket()
	s.recordSandboxes()
	s.addStandingCopy()
	return s
}

func (s *site) client(opts client.Options) *client.Client {
	c := must(client.New(opts))
	s.t.Cleanup(c.Close)
	return c
}

func (s *site) token(tenant string, r *coppicev1.CreateTokenRequest) *coppicev1.CreateTokenResponse {
	return must(s.client(client.Options{DataDir: s.dir, Tenant: tenant}).CreateToken(s.t.Context(), r))
}

func (s *site) revoke(token string) {
	must(s.admin.RevokeToken(s.t.Context(), &coppicev1.RevokeTokenRequest{Id: token}))
}

// state describes everything that a route might change.
func (s *site) state() string {
	ctx := s.t.Context()
	must(s.admin.Flush(ctx, &coppicev1.FlushRequest{})) // A tenant's use is exact only after a commit.
	var names []string
	for _, d := range must(s.victim.ListDisks(ctx, &coppicev1.ListDisksRequest{})).GetDisks() {
		names = append(names, fmt.Sprint(d.GetName(), d.GetSize(), d.GetUsed(), d.GetCheckpoints()))
	}
	deleted := len(must(s.victim.ListDeleted(ctx, &coppicev1.ListDeletedRequest{})).GetCheckpoints())
	return fmt.Sprint(names, deleted, s.bucketState(), must(s.victim.ListTokens(ctx, &coppicev1.ListTokensRequest{})),
		must(s.admin.ListTenants(ctx, &coppicev1.ListTenantsRequest{})),
		must(s.admin.ListImages(ctx, &coppicev1.ListImagesRequest{})),
		len(must(s.victim.ListStandingCopies(ctx, &coppicev1.ListStandingCopiesRequest{})).GetCopies()))
}

// A route is one way to ask for something of the victim's. It returns whatever it was told, and
// whether that was a refusal.
type route struct {
	try func(s *site, token, tenant string) (answer string, refused bool)
	// reads is set if a read-only token for the disk may take it.
	reads bool
	// anyone is set if any valid token may take it, and is told only of what it covers.
	anyone bool
}

func rpcRoute(method, request string) route {
	return route{try: func(s *site, token, tenant string) (string, bool) {
		body, kind := []byte(strings.ReplaceAll(request, "TOKEN-ID", s.tokenID)), "application/json"
		name := protoreflect.FullName("coppice.v1." + strings.Replace(method, "/", ".", 1))
		if m := must(
			protoregistry.GlobalFiles.FindDescriptorByName(
				name)).(protoreflect.MethodDescriptor); m.IsStreamingClient() || m.IsStreamingServer() {
			body, kind = append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body))), body...),
				"application/connect+json"
		}
		r := must(http.NewRequestWithContext(s.t.Context(), http.MethodPost, s.control+"/coppice.v1."+method,
			bytes.NewReader(body)))
		r.Header = http.Header{
			"Content-Type": {kind}, "Authorization": {"Bearer " + token}, coppicev1.TenantHeader: {tenant},
		}
		response := must(http.DefaultClient.Do(r))
		defer response.Body.Close()
		answer := string(must(io.ReadAll(response.Body)))
		return answer, slices.ContainsFunc([]connect.Code{
			connect.CodePermissionDenied, connect.CodeUnauthenticated, connect.CodeNotFound,
		},
			func(code connect.Code) bool { return strings.Contains(answer, `"`+code.String()+`"`) })
	}}
}

// NBD's options and commands.
const (
	optExportName, optList, optInfo, optGo                               = 1, 3, 6, 7
	optStructuredReply, optSetMetaContext                                = 8, 10
	cmdRead, cmdWrite, cmdFlush, cmdTrim, cmdWriteZeroes, cmdBlockStatus = 0, 1, 3, 4, 6, 7
)

var be = binary.BigEndian

func counted(data string) []byte { return append(be.AppendUint32(nil, uint32(len(data))), data...) }

func writeOption(conn net.Conn, option uint32, data []byte) {
	must(conn.Write(append(be.AppendUint32([]byte("IHAVEOPT"), option), counted(string(data))...)))
}

// askForAllocation sends the options that must come before BLOCK_STATUS. It opens no disk.
func askForAllocation(conn net.Conn, export string) {
	const allocation = "base:allocation"
	writeOption(conn, optStructuredReply, nil)
	writeOption(conn, optSetMetaContext, append(be.AppendUint32(counted(export), 1), counted(allocation)...))
	must(io.ReadFull(conn, make([]byte, 3*20+4+len(allocation))))
}

// sendOption returns the connection, and the first bytes of the reply, which are none if it was cut.
func (s *site) sendOption(option uint32, export string, first ...func(net.Conn, string)) (net.Conn, []byte) {
	conn := must(net.Dial("tcp", s.nbd))
	s.t.Cleanup(func() { _ = conn.Close() })
	must(io.ReadFull(conn, make([]byte, 18)))
	must(conn.Write([]byte{0, 0, 0, 3}))
	for _, negotiate := range first {
		negotiate(conn, export)
	}
	data, replySize := []byte(export), 10
	if option == optList {
		data, replySize = nil, 20
	} else if option != optExportName {
		data, replySize = append(counted(export), 0, 0), 20
	}
	writeOption(conn, option, data)
	reply := make([]byte, replySize)
	n, _ := io.ReadFull(conn, reply)
	return conn, reply[:n]
}

func export(token, tenant string) string {
	return strings.Replace(token+"/"+tenant+"/secret", "//", "/", 1)
}

func nbdOption(option uint32) route {
	return route{try: func(s *site, token, tenant string) (string, bool) {
		_, reply := s.sendOption(option, export(token, tenant))
		return "", len(reply) == 0 || len(reply) == 20 && reply[12]&0x80 != 0
	}}
}

func nbdCommand(command uint16, first ...func(net.Conn, string)) route {
	return route{try: func(s *site, token, tenant string) (string, bool) {
		conn, reply := s.sendOption(optExportName, export(token, tenant), first...)
		if len(reply) == 0 {
			return "", true
		}
		request := be.AppendUint32(
			append(be.AppendUint16([]byte("\x25\x60\x95\x13\x00\x00"), command), make([]byte, 16)...), 1)
		if command == cmdWrite {
			request = append(request, 'x')
		}
		if command == cmdFlush {
			request[len(request)-1] = 0
		}
		must(conn.Write(request))
		reply = make([]byte, 16)
		must(io.ReadFull(conn, reply))
		if command == cmdBlockStatus { // This command has a structured reply.
			return "", reply[6]&0x80 != 0
		}
		return "", be.Uint32(reply[4:]) != 0
	}}
}

// remoteMount starts a remote mount's session, with no kernel.
func remoteMount(write bool) route {
	return route{try: func(s *site, token, tenant string) (string, bool) {
		c, err := client.New(client.Options{Server: s.control, Token: token, Tenant: tenant})
		require.NoError(s.t, err)
		opts := remote.Options{Ref: engine.Ref{Disk: "secret"}}
		session, err := remote.Opener(s.t.Context(), c.DialMount, opts)(noKernel{})
		if err != nil {
			return "", true
		}
		defer func() { _ = session.Close() }()
		f, err := session.Open(must(session.Lookup(engine.Root, engine.ImageName)).Ino, write)
		if err == nil && write {
			err = f.Write([]byte("x"), 0, engine.WriteOptions{})
		}
		return "", err != nil
	}}
}

type noKernel struct{}

func (noKernel) InvalidateInode(engine.Ino)        {}
func (noKernel) InvalidateName(engine.Ino, string) {}

func reads(r route) route  { r.reads = true; return r }
func anyone(r route) route { r.reads, r.anyone = true, true; return r }

var routes = func() map[string]route {
	routes := map[string]route{
		"NBD EXPORT_NAME":  reads(nbdOption(optExportName)),
		"NBD INFO":         reads(nbdOption(optInfo)),
		"NBD GO":           reads(nbdOption(optGo)),
		"NBD LIST":         nbdOption(optList),
		"NBD WRITE":        nbdCommand(cmdWrite),
		"NBD TRIM":         nbdCommand(cmdTrim),
		"NBD WRITE_ZEROES": nbdCommand(cmdWriteZeroes),
		"NBD READ":         reads(nbdCommand(cmdRead)),
		"NBD FLUSH":        reads(nbdCommand(cmdFlush)),
		"NBD BLOCK_STATUS": reads(nbdCommand(cmdBlockStatus, askForAllocation)),
	}
	routes["mount"], routes["mount and write"] = reads(remoteMount(false)), remoteMount(true)
	for name, r := range s3Routes {
		routes["S3 "+name] = r
	}
	routes["a sandbox's port"], routes["receive a push"] = sandboxPort, receivePush
	const inGuest = `{"at": {"sandbox": "secret-box"}}`
	same := func(r route) route { return r }
	for _, r := range []struct {
		kind            func(route) route
		method, request string
	}{
		{same, "DiskService/CreateDisk", `{"name": "new"}`},
		{same, "DiskService/ImportDisk", `{"disk": {"name": "new"}}`},
		{anyone, "DiskService/ListDisks", `{}`},
		{reads, "DiskService/GetDisk", `{"name": "secret"}`},
		{same, "DiskService/ResizeDisk", `{"name": "secret", "size": 1, "shrink": true}`},
		{same, "DiskService/Remove", `{"ref": "secret@hidden", "force": true}`},
		{anyone, "DiskService/ListDeleted", `{}`},
		{same, "DiskService/Restore", `{"ref": "secret@to-restore"}`},
		{same, "DiskService/Purge", `{"ref": "secret@to-purge"}`},
		{reads, "DiskService/Export", `{"ref": "secret@hidden"}`},
		{same, "DiskService/CreateCheckpoint", `{"disk": "secret"}`},
		{anyone, "DiskService/ListCheckpoints", `{}`},
		{same, "DiskService/CreateBranch", `{"source": "secret@hidden", "name": "new"}`},
		{reads, "DiskService/Refresh", `{"disk": "secret"}`},
		{same, "DiskService/Rollback", `{"ref": "secret@hidden", "force": true}`},
		{same, "DiskService/Update", `{"ref": "secret", "labels": {"k": "v"}}`},
		{reads, "DiskService/Diff", `{"from": "secret@hidden", "to": "secret"}`},
		{reads, "DiskService/Watch", `{"disk": "secret"}`}, // A block disk ends the watch at once.
		{reads, "DiskService/GetHome", `{"ref": "secret"}`},
		{reads, "DiskService/MeasureSpace", `{"disk": "secret"}`},
		{reads, "FileService/SearchFiles", `{"ref": "secret", "glob": "none"}`},
		{same, "DiskService/Merge", `{"source": "secret@hidden", "disk": "other", "base": "other"}`},
		{same, "DiskService/BeginTry", `{"disk": "secret-files"}`}, // The disk's Object Lock ends the try at once.
		{same, "DiskService/EndTry", `{"disk": "secret", "id": 1}`},
		{reads, "FileService/ReadFile", `{"ref": "secret"}`},
		{reads, "FileService/ListFiles", `{"ref": "secret"}`},
		{same, "FileService/WriteFile", `{"disk": "secret-files", "path": "Zg==", "end": true}`},
		{same, "FileService/RemoveFile", `{"disk": "secret-files", "path": "ZGly"}`},
		{anyone, "NodeService/GetStatus", `{}`},
		{same, "NodeService/Mount", `{"mount": {"ref": "secret", "dir": "not absolute"}}`},
		{same, "NodeService/Unmount", `{"dir": "not absolute"}`},
		{same, "NodeService/Flush", `{"disk": "secret"}`},
		{same, "NodeService/CollectGarbage", `{}`},
		{same, "NodeService/Check", `{}`},
		{same, "AccessService/CreateTenant", `{"name": "new"}`},
		{same, "AccessService/ListTenants", `{}`},
		{same, "AccessService/SetTenant", `{"name": "victim", "settings": {"maxDisks": 1}}`},
		{same, "AccessService/RemoveTenant", `{"name": "victim", "force": true}`},
		{same, "AccessService/CreateToken", `{"ref": "secret"}`},
		{same, "AccessService/ListTokens", `{}`},
		{same, "AccessService/RevokeToken", `{"id": "TOKEN-ID"}`},
		{same, "AccessService/SetImage", `{"ref": "secret@hidden", "shared": true}`},
		{reads, "AccessService/ListImages", `{}`},
		{reads, "PushService/Push", `{"ref": "secret@hidden"}`}, // With no receiver, it ends before it dials.
		{anyone, "PushService/ListStandingCopies", `{}`},
		{same, "PushService/StopStandingCopies", `{"disk": "secret-copied"}`},
		{same, "ClusterService/GetCluster", `{}`},
		{same, "ClusterService/AddNode", `{"name": "d", "address": "127.0.0.1:1"}`},
		{same, "ClusterService/RemoveNode", `{"name": "a"}`},
		{same, "ClusterService/TransferLead", `{}`},
		{same, "FleetService/GetFleet", `{}`},
		{same, "FleetService/AddCluster", `{"name": "b"}`},
		{same, "FleetService/RemoveCluster", `{"name": "b"}`},
		{same, "FleetService/MoveTenant", `{"tenant": "victim", "cluster": "b"}`},
		{same, "FleetService/GetMove", `{"tenant": "victim"}`},
		{same, "FleetService/AbandonMove", `{"tenant": "victim"}`},
		{
			same, "SandboxService/CreateSandbox",
			`{"name": "new-box", "source": "secret@hidden", "settings": {"runtime": "qemu"}, "end": true}`,
		},
		{anyone, "SandboxService/ListSandboxes", `{}`},
		{reads, "SandboxService/GetSandbox", `{"name": "secret-box"}`},
		{reads, "SandboxService/GetEgress", `{"name": "secret-box"}`},
		{same, "SandboxService/SetEgress", `{"name": "secret-box", "allow": ["pypi"]}`},
		{same, "SandboxService/StartSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/StopSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/PauseSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/ResumeSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/ForkSandbox", `{"source": "secret-box", "name": "new-fork"}`},
		{same, "SandboxService/RemoveSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/Exec", `{"name": "secret-box", "command": ["true"]}`},
		{same, "SandboxService/SendInput", `{"name": "secret-box", "end": true}`},
		{same, "SandboxService/SetSessionLimit", `{"name": "secret-box"}`},
		{same, "SandboxService/CheckpointSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/RollbackSandbox", `{"name": "secret-box"}`},
		{same, "SandboxService/RemoveSandboxCheckpoint", `{"name": "secret-box", "checkpoint": "spare"}`},
		{same, "SandboxService/JoinCommand", `{"name": "secret-box", "id": "1"}`},
		{same, "SandboxService/ListCommands", `{"name": "secret-box"}`},
		{same, "SandboxService/SignalCommand", `{"name": "secret-box", "id": "1", "signal": 9}`},
		{same, "SandboxService/ResizeTerminal", `{"name": "secret-box", "id": "1"}`},
		{same, "SandboxService/StatGuestFile", inGuest},
		{same, "SandboxService/ListGuestFiles", inGuest},
		{same, "SandboxService/ReadGuestFile", inGuest},
		{same, "SandboxService/WriteGuestFile", inGuest},
		{same, "SandboxService/MakeGuestDirectory", inGuest},
		{same, "SandboxService/MoveGuestFile", inGuest},
		{same, "SandboxService/RemoveGuestFile", inGuest},
		{same, "SandboxService/WatchGuestFiles", inGuest},
		{same, "SandboxService/CreateTemplate", `{"name": "new", "sandbox": "secret-box"}`},
		{reads, "SandboxService/GetTemplate", `{"name": "secret"}`},
		{anyone, "SandboxService/ListTemplates", `{}`},
		{same, "SandboxService/RemoveTemplate", `{"name": "secret"}`},
		{reads, "SandboxService/GetSandboxLimits", `{}`},
		{same, "SandboxService/SetSandboxLimits", `{"cpus": 1000}`},
	} {
		routes[r.method] = r.kind(rpcRoute(r.method, r.request))
	}
	return routes
}()

func TestNoRouteIsMissingFromTheTable(t *testing.T) {
	declared := func(path, pattern string) (names []string) {
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(must(os.ReadFile("../../../"+path)), -1) {
			names = append(names, string(match[1]))
		}
		require.Greater(t, len(names), 5, path)
		return names
	}
	for _, name := range declared("s3gw/routes.go", `(?m)^\t\{"(\w+)", "[A-Z]+", `) {
		require.Contains(t, routes, "S3 "+name)
	}
	opensNoDisk := []string{
		"ABORT", "START_TLS", "STRUCTURED_REPLY", "LIST_META_CONTEXT", "SET_META_CONTEXT", "DISCONNECT",
	}
	const number = `(?m)^\t(?:[oO]pt|Cmd)([A-Z]\w+) += \d+$`
	for _, constant := range append(declared("internal/protocol/nbdwire/negotiation.go", number),
		declared("internal/protocol/nbdwire/nbdwire.go", number)...) {
		name := strings.ToUpper(regexp.MustCompile(`([a-z])([A-Z])`).ReplaceAllString(constant, "${1}_$2"))
		if !slices.Contains(opensNoDisk, name) {
			require.Contains(t, routes, "NBD "+name)
		}
	}
	protoregistry.GlobalFiles.RangeFilesByPackage("coppice.v1", func(file protoreflect.FileDescriptor) bool {
		for i, services := 0, file.Services(); i < services.Len(); i++ {
			for j, methods := 0, services.Get(i).Methods(); j < methods.Len(); j++ {
				require.Contains(t, routes, fmt.Sprint(services.Get(i).Name(), "/", methods.Get(j).Name()))
			}
		}
		return true
	})
}

func TestNoRouteLetsTheWrongTokenAtADisk(t *testing.T) { tryWrongTokens(t, newSite(t)) }

func tryWrongTokens(t *testing.T, s *site) {
	secret := func(tenant string, r *coppicev1.CreateTokenRequest) string { return s.token(tenant, r).GetSecret() }
	revoked, neighbour := secret("victim", &coppicev1.CreateTokenRequest{}),
		secret("neighbour", &coppicev1.CreateTokenRequest{})
	s.revoke(revoked)
	callers := []struct {
		name, token, tenant string
		valid, mayRead      bool
	}{
		{name: "another tenant's", token: neighbour, tenant: "victim"},
		{
			name:  "another disk's",
			token: secret("victim", &coppicev1.CreateTokenRequest{Ref: new("other"), Branches: true}),
			valid: true,
		},
		{
			name:    "read-only",
			token:   secret("victim", &coppicev1.CreateTokenRequest{ReadOnly: true}),
			valid:   true,
			mayRead: true,
		},
		{name: "expired", token: secret("victim", &coppicev1.CreateTokenRequest{Ttl: durationpb.New(time.Nanosecond)})},
		{name: "revoked", token: revoked},
		{name: "a right id with a wrong secret", token: "coppice_" + s.tokenID + "_wrong"},
		{name: "none", token: ""},
	}
	before := s.state()
	for name, route := range routes {
		for _, c := range callers {
			answer, refused := route.try(s, c.token, c.tenant)
			allowed := c.valid && route.anyone || c.mayRead && route.reads
			require.Equal(t, !allowed, refused, "%s with %s token: %s", name, c.name, answer)
			if !refused && !c.mayRead {
				require.NotRegexp(t, "secret|hidden|"+s.dir, answer, "%s with %s token", name, c.name)
			}
		}
	}
	require.Equal(t, before, s.state())

	// In its own tenant, the neighbour finds none of those names.
	for name, route := range routes {
		answer, refused := route.try(s, neighbour, "")
		require.True(t, refused || !strings.Contains(answer, "secret") && !strings.Contains(answer, s.tokenID),
			"%s: %s", name, answer)
	}
	for _, made := range []string{"new", "new-bucket"} {
		must(s.client(client.Options{Server: s.control, Token: neighbour}).Remove(t.Context(),
			&coppicev1.RemoveRequest{Ref: made, Purge: true}))
	}
	require.Equal(t, before, s.state())

	for _, misplaced := range []struct {
		route  route
		tenant string
	}{
		{rpcRoute("DiskService/GetDisk", `{"name": "`+neighbour+`"}`), ""}, {routes["NBD GO"], neighbour},
		{routes["NodeService/GetStatus"], neighbour},
	} {
		answer, _ := misplaced.route.try(s, callers[1].token, misplaced.tenant)
		require.NotContains(t, answer, neighbour)
	}
	log := string(must(os.ReadFile(s.logFile)))
	require.Regexp(t,
		`msg=refused action=rollback target=secret@hidden tenant=victim by="token \w+" `+
			`from=127.0.0.1:\d+ reason="the token is read-only"`, log)
	require.Regexp(t, `msg=changed action=remove target=new tenant=neighbour by="token \w+"`, log)
	require.NotRegexp(t, `coppice_\w{17}\w`, log)
}

// The refusals above mean something only if the same requests work for somebody.
func TestAnAdministratorsTokenTakesEveryRoute(t *testing.T) {
	s := newSite(t)
	takeEveryRoute(t, s, s.token("", &coppicev1.CreateTokenRequest{Admin: true}).GetSecret())
}

func takeEveryRoute(t *testing.T, s *site, admin string, except ...string) {
	last := []string{
		"DiskService/Remove", "SandboxService/RemoveSandbox", "SandboxService/RemoveTemplate",
		"AccessService/RemoveTenant",
	}
	for name, route := range routes {
		if name != "NBD LIST" && !slices.Contains(last, name) && !slices.Contains(except, name) {
			answer, refused := route.try(s, admin, "victim")
			require.False(t, refused, "%s: %s", name, answer)
		}
	}
	for _, name := range last {
		answer, _ := routes[name].try(s, admin, "victim")
		require.Contains(t, []string{"{}", `{"restorable":true}`}, answer)
	}
}

func TestAMisspeltLimitGrantsNothingAndAStalledStrangerIsCutOff(t *testing.T) {
	s := newSite(t)
	admin := s.token("", &coppicev1.CreateTokenRequest{Admin: true}).GetSecret()
	answer, _ := rpcRoute("AccessService/CreateToken", `{"disk": "secret"}`).try(s, admin, "victim")
	require.Contains(t, answer, "unknown field")

	conn := must(net.Dial("tcp", strings.TrimPrefix(s.control, "http://")))
	defer conn.Close()
	must(io.WriteString(conn,
		"POST /coppice.v1.NodeService/GetStatus HTTP/1.1\r\nHost: h\r\nContent-Length: 10\r\n\r\n{"))
	require.Contains(t, string(must(io.ReadAll(conn))), "401 Unauthorized")
}

func TestRevokingATokenEndsItsConnections(t *testing.T) {
	s := newSite(t)
	token := s.token("victim", &coppicev1.CreateTokenRequest{}).GetSecret()
	remote := s.client(client.Options{Server: s.control, Token: token})
	made := must(remote.CreateToken(t.Context(), &coppicev1.CreateTokenRequest{Ref: new("secret")})).GetSecret()
	conn, reply := s.sendOption(optExportName, export(made, ""))
	require.Len(t, reply, 10)
	stalled := must(remote.ImportDisk(t.Context()))
	require.NoError(t, stalled.Send(&coppicev1.ImportDiskRequest{
		Step: &coppicev1.ImportDiskRequest_Disk{Disk: &coppicev1.CreateDiskRequest{Name: "new"}},
	}))

	s.revoke(token)

	require.Empty(t, must(io.ReadAll(conn)))
	require.Eventually(t, func() bool {
		return stalled.Send(&coppicev1.ImportDiskRequest{
			Step: &coppicev1.ImportDiskRequest_Piece{Piece: &coppicev1.Piece{}},
		}) != nil
	}, time.Minute, 50*time.Millisecond)
	require.NotContains(t, s.state(), "new")
}
