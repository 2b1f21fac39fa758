package coppicev1

// TenantHeader names the tenant that an administrator's request is for. A token goes in
// "Authorization", after "Bearer".
const TenantHeader = "Coppice-Tenant"

// RequestIDHeader holds up to 128 bytes that the caller chose for one request. If it sends the request again
// with the same id, a change that has been made is not repeated, and the answer is as it was.
const RequestIDHeader = "Coppice-Request-Id"

// RequestAgeHeader is on a request that is being sent again, and holds the milliseconds since it was first sent. With
// it, a change whose id may have been forgotten is refused with the code "aborted", and not made a second time.
const RequestAgeHeader = "Coppice-Request-Age"

// ForwardedHeader is on a response that a node has forwarded from its leader, or from another cluster.
const ForwardedHeader = "Coppice-Forwarded"

// RouteHeader is on a response from a node of a fleet, if another cluster serves the request's tenant. It lists that
// cluster's URLs, with commas between them, so that the client can call it directly. If the tenant excludes the node's
// region, the response is a redirect to the first of them.
const RouteHeader = "Coppice-Route"

// OriginHeader is how one cluster of a fleet tells another where a request that it has forwarded came from.
const OriginHeader = "Coppice-Origin"

// MachineHeader is how a node of a cluster tells the leader that a request came through its own socket.
const MachineHeader = "Coppice-Machine"

// TryHeader lists, with commas between them, the keys of the tries that a request is part of. The S3 API takes it too.
const TryHeader = "Coppice-Try"

// A remote mount starts with a GET of MountPath, which asks to upgrade to MountProtocol.
const (
	MountPath     = "/mount"
	MountProtocol = "coppice-mount/1"
)

// A push starts with a GET of PushPath at its receiver, which asks to upgrade to PushProtocol. The stream has a version
// of its own.
const (
	PushPath     = "/push"
	PushProtocol = "coppice-push"
)

// FinalHeader is on an "unavailable" answer that every node of a cluster would give, such as for a failing bucket.
const FinalHeader = "Coppice-Final"

// AdvisedHeader is on a refusal whose message already says what to do instead.
const AdvisedHeader = "Coppice-Advised"

// NoBaseHeader is on the "out_of_range" answer to a merge that can go ahead only if the request names its base.
const NoBaseHeader = "Coppice-No-Base"

// A connection to a TCP port in a guest starts with a GET of PortPath/SANDBOX/PORT, which asks to upgrade to
// PortProtocol. It needs the rights that Exec does.
const (
	PortPath     = "/coppice.v1.SandboxService/ports"
	PortProtocol = "tcp"
)
