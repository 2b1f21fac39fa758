package main

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// These types are what --json prints, besides those of package result.

type mount struct {
	Tenant     string `json:"tenant"`
	Ref        string `json:"ref"`
	Dir        string `json:"dir"`
	ReadOnly   bool   `json:"read_only"`
	Exclusive  bool   `json:"exclusive"`
	Privileged bool   `json:"privileged"`
	NoExec     bool   `json:"no_exec"`
	Error      string `json:"error"`
}

func mountOf(m *coppicev1.Mount) mount {
	return mount{
		Tenant:     m.GetTenant(),
		Ref:        m.GetRef(),
		Dir:        m.GetDir(),
		ReadOnly:   m.GetReadOnly(),
		Exclusive:  m.GetExclusive(),
		Privileged: m.GetPrivileged(),
		NoExec:     m.GetNoExec(),
		Error:      m.GetError(),
	}
}

type serverStatus struct {
	Version     string  `json:"version"`
	PID         int32   `json:"pid"`
	DataDir     string  `json:"data_dir"`
	NBDSocket   string  `json:"nbd_socket"`
	Disks       int32   `json:"disks"`
	Checkpoints int32   `json:"checkpoints"`
	Mounts      []mount `json:"mounts"`
	Fault       string  `json:"fault"`
	Warning     string  `json:"warning"`

	Bucket    string     `json:"bucket"`
	HostOnly  bool       `json:"host_only"`
	Encrypted bool       `json:"encrypted"`
	ReadOnly  bool       `json:"read_only"`
	Flushed   *time.Time `json:"flushed"`

	LogicalBytes  int64 `json:"logical_bytes"`
	LiveBytes     int64 `json:"live_bytes"`
	Counting      bool  `json:"counting"`
	DeadBytes     int64 `json:"dead_bytes"`
	StoredBytes   int64 `json:"stored_bytes"`
	GarbageBytes  int64 `json:"garbage_bytes"`
	LocalBytes    int64 `json:"local_bytes"`
	JournalLimit  int64 `json:"journal_limit"`
	CacheBytes    int64 `json:"cache_bytes"`
	CacheLimit    int64 `json:"cache_limit"`
	HostFreeBytes int64 `json:"host_free_bytes"`

	Tenant         string `json:"tenant"`
	Admin          bool   `json:"admin"`
	ControlAddress string `json:"control_address"`
	NBDAddress     string `json:"nbd_address"`
	S3Address      string `json:"s3_address"`
	E2BAddress     string `json:"e2b_address"`
	Quota          int64  `json:"quota"`
	Used           int64  `json:"used"`

	StandingCopies result.StandingCopyTotals `json:"standing_copies"`
}

func statusOf(s *coppicev1.GetStatusResponse) serverStatus {
	return serverStatus{
		Version:        s.GetVersion(),
		PID:            s.GetPid(),
		DataDir:        s.GetDataDir(),
		NBDSocket:      s.GetNbdSocket(),
		StandingCopies: result.StandingCopyTotalsOf(s.GetStandingCopies()),
		Disks:          s.GetDisks(),
		Checkpoints:    s.GetCheckpoints(),
		Mounts:         result.List(s.GetMounts(), mountOf),
		Fault:          s.GetFault(),
		Warning:        s.GetWarning(),
		Bucket:         s.GetBucket(),
		HostOnly:       s.GetHostOnly(),
		Encrypted:      s.GetEncrypted(),
		ReadOnly:       s.GetReadOnly(),
		Flushed:        result.OptionalTime(s.GetFlushed()),
		LogicalBytes:   s.GetLogicalBytes(),
		LiveBytes:      s.GetLiveBytes(),
		Counting:       s.GetCounting(),
		DeadBytes:      s.GetDeadBytes(),
		StoredBytes:    s.GetStoredBytes(),
		GarbageBytes:   s.GetGarbageBytes(),
		LocalBytes:     s.GetLocalBytes(),
		JournalLimit:   s.GetJournalLimit(),
		CacheBytes:     s.GetCacheBytes(),
		CacheLimit:     s.GetCacheLimit(),
		HostFreeBytes:  s.GetHostFreeBytes(),
		Tenant:         s.GetTenant(),
		Admin:          s.GetAdmin(),
		ControlAddress: s.GetControlAddress(),
		NBDAddress:     s.GetNbdAddress(),
		S3Address:      s.GetS3Address(),
		E2BAddress:     s.GetE2BAddress(),
		Quota:          s.GetQuota(),
		Used:           s.GetUsed(),
	}
}

type gcResult struct {
	RewrittenBytes int64 `json:"rewritten_bytes"`
	DeletedBytes   int64 `json:"deleted_bytes"`
	WaitingBytes   int64 `json:"waiting_bytes"`
}

type report struct {
	OK          bool     `json:"ok"`
	Disks       int32    `json:"disks"`
	Checkpoints int32    `json:"checkpoints"`
	Bytes       int64    `json:"bytes"`
	Damage      []damage `json:"damage"`
}

type damage struct {
	Tenant  string `json:"tenant"`
	Ref     string `json:"ref"`
	Path    string `json:"path"`
	Offset  int64  `json:"offset"`
	Length  int64  `json:"length"`
	Problem string `json:"problem"`
}

func reportOf(r *coppicev1.CheckResponse_Report) report {
	found := result.List(r.GetDamage(), func(d *coppicev1.Damage) damage {
		return damage{
			Tenant:  d.GetTenant(),
			Ref:     d.GetRef(),
			Path:    string(d.GetPath()),
			Offset:  d.GetOffset(),
			Length:  d.GetLength(),
			Problem: d.GetProblem(),
		}
	})
	return report{
		OK: len(found) == 0, Disks: r.GetDisks(), Checkpoints: r.GetCheckpoints(), Bytes: r.GetBytes(), Damage: found,
	}
}

type tenant struct {
	Name            string `json:"name"`
	Disks           int32  `json:"disks"`
	MaxDisks        uint32 `json:"max_disks"`
	Quota           int64  `json:"quota"`
	Used            int64  `json:"used"`
	Bucket          string `json:"bucket"`
	CredentialsFile string `json:"credentials_file"`
	KeyFile         string `json:"key_file"`
	Fault           string `json:"fault"`

	LinkCredentialsFile  string `json:"link_credentials_file"`
	ServerBucketFallback bool   `json:"server_bucket_fallback"`
	Waiting              int64  `json:"waiting"`

	Cluster string   `json:"cluster,omitempty"`
	Regions []string `json:"regions,omitempty"`
}

func tenantOf(t *coppicev1.Tenant) tenant {
	return tenant{
		Name:                 t.GetName(),
		Disks:                t.GetDisks(),
		MaxDisks:             t.GetMaxDisks(),
		Quota:                t.GetQuota(),
		Used:                 t.GetUsed(),
		Bucket:               t.GetBucket(),
		CredentialsFile:      t.GetCredentialsFile(),
		KeyFile:              t.GetKeyFile(),
		Fault:                t.GetFault(),
		LinkCredentialsFile:  t.GetLinkCredentialsFile(),
		ServerBucketFallback: t.GetServerBucketFallback(),
		Waiting:              t.GetWaiting(),
		Cluster:              t.GetCluster(),
		Regions:              t.GetRegions(),
	}
}

type token struct {
	ID       string     `json:"id"`
	Tenant   string     `json:"tenant"`
	Limited  bool       `json:"limited"`
	Ref      string     `json:"ref"`
	Branches bool       `json:"branches"`
	ReadOnly bool       `json:"read_only"`
	Admin    bool       `json:"admin"`
	Created  time.Time  `json:"created"`
	Expires  *time.Time `json:"expires"`
}

func tokenOf(t *coppicev1.Token) token {
	return token{
		ID:       t.GetId(),
		Tenant:   t.GetTenant(),
		Limited:  t.GetLimited(),
		Ref:      t.GetRef(),
		Branches: t.GetBranches(),
		ReadOnly: t.GetReadOnly(),
		Admin:    t.GetAdmin(),
		Created:  t.GetCreated().AsTime(),
		Expires:  result.OptionalTime(t.GetExpires()),
	}
}
