package linked

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/linkfs"
	"github.com/coppicefs/coppice/engine/internal/objectfs"
	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/disk/filesys"
)

// This file converts between a file's attributes and an object's metadata. The first four names, and their decimal
// values, are those of s3fs.
const (
	modeName  = "mode"
	uidName   = "uid"
	gidName   = "gid"
	mtimeName = "mtime"
	stampName = "coppicewrite"

	// maxVersionBytes keeps a record of an object within one item of a tree.
	maxVersionBytes = 300
	metadataPrefix  = "x-amz-meta-"
)

// outdatedNames are other tools' checksums of the content.
var outdatedNames = []string{"md5chksum", "s3cmd-attrs"}

func entryOf(o *record.Plain) backends.Entry {
	object := backends.Object{Key: o.GetKey(), Size: o.GetSize(), Version: backends.Version(o.GetTag())}
	return backends.Entry{Object: object, VersionID: o.GetVersionId()}
}

func plainOf(e backends.Entry) *record.Plain {
	o := &record.Plain{Key: e.Key, Tag: string(e.Version), Size: e.Size, ModifiedUnixNano: e.Modified.UnixNano()}
	if len(e.VersionID) <= maxVersionBytes {
		o.VersionId = e.VersionID
	}
	return o
}

// conditionFor returns the condition that a key still holds an object, or with nil that it still holds none.
func conditionFor(e *backends.Entry) backends.Condition {
	return backends.Condition{Absent: e == nil, Version: backends.Version(tagOf(e))}
}

// tagOf returns an object's version, which is empty for no object.
func tagOf(e *backends.Entry) string {
	if e == nil {
		return ""
	}
	return string(e.Version)
}

// folder describes a folder that has no marker, or whose marker has not been looked for.
func (l *Link) folder(key string) *record.Plain {
	return &record.Plain{Key: key, ModifiedUnixNano: l.created}
}

func (l *Link) defaultTraits(o *record.Plain) *record.Traits {
	t := &record.Traits{Mode: syscall.S_IFDIR | 0o755, Uid: l.settings.GetUid(), Gid: l.settings.GetGid()}
	if !linkfs.IsFolder(o.GetKey()) {
		// The time is cut to whole seconds, since only a listing gives an object's time more precisely than that.
		t.Mode, t.ModifiedSeconds = syscall.S_IFREG|0o644, o.GetModifiedUnixNano()/1e9
	}
	return t
}

// provisional gives default attributes to an object whose metadata has not been read.
func (l *Link) provisional(o *record.Plain) linkfs.Found {
	o.Traits = l.defaultTraits(o)
	return linkfs.Found{Plain: o, Provisional: true}
}

// fromMetadata describes an object from its metadata, and ignores any values that make no sense.
func (l *Link) fromMetadata(e backends.Entry) linkfs.Found {
	f, metadata := linkfs.Found{Plain: plainOf(e), Headers: pairsOf(e.Properties)}, e.Properties.Metadata
	f.Traits = l.defaultTraits(f.Plain)
	t := f.Traits
	if mode, ok := parseMode(metadata[modeName]); ok {
		if mode&syscall.S_IFMT == syscall.S_IFLNK && t.GetMode()&syscall.S_IFMT == syscall.S_IFREG {
			t.Mode = mode
		}
		t.Mode = t.GetMode()&syscall.S_IFMT | mode&^syscall.S_IFMT
	}
	for name, id := range map[string]*uint32{uidName: &t.Uid, gidName: &t.Gid} {
		if n, err := strconv.ParseUint(metadata[name], 10, 32); err == nil {
			*id = uint32(n)
		}
	}
	whole, fraction, _ := strings.Cut(metadata[mtimeName], ".")
	seconds, errSeconds := strconv.ParseInt(whole, 10, 40)
	nanos, errNanos := strconv.ParseUint((fraction + "000000000")[:9], 10, 32)
	if errSeconds == nil && errNanos == nil && !linkfs.IsFolder(e.Key) {
		t.ModifiedSeconds, t.ModifiedNanos = seconds, int64(nanos)
	}
	return f
}

// parseMode accepts a mode in decimal, or in the octal that rclone writes.
func parseMode(text string) (uint32, bool) {
	for _, base := range []int{10, 8} {
		mode, err := strconv.ParseUint(text, base, 16)
		if kind := mode & syscall.S_IFMT; err == nil &&
			(kind == syscall.S_IFREG || kind == syscall.S_IFDIR || kind == syscall.S_IFLNK) {
			return uint32(mode), true
		}
	}
	return 0, false
}

func isSymlink(o *record.Plain) bool {
	return o.GetTraits().GetMode()&syscall.S_IFMT == syscall.S_IFLNK
}

// withTraits returns properties that have a file's traits, and nothing that described other content.
func withTraits(p backends.Properties, t *record.Traits, sameContent bool) backends.Properties {
	metadata := map[string]string{}
	maps.Copy(metadata, p.Metadata)
	maps.DeleteFunc(metadata, func(name, _ string) bool {
		return name == stampName || !sameContent && slices.Contains(outdatedNames, name)
	})
	metadata[modeName] = fmt.Sprint(t.GetMode())
	metadata[uidName], metadata[gidName] = fmt.Sprint(t.GetUid()), fmt.Sprint(t.GetGid())
	if t.GetMode()&syscall.S_IFMT != syscall.S_IFDIR {
		metadata[mtimeName] = fmt.Sprintf("%d.%09d", t.GetModifiedSeconds(), t.GetModifiedNanos())
	}
	p.Metadata = metadata
	return p
}

func headerFields(h *backends.Headers) map[string]*string {
	return map[string]*string{
		"Cache-Control": &h.CacheControl, "Content-Disposition": &h.ContentDisposition,
		"Content-Encoding": &h.ContentEncoding,
		"Content-Language": &h.ContentLanguage, "Content-Type": &h.ContentType,
	}
}

// pairsOf returns the headers that the S3 surface shows for an object.
func pairsOf(p *backends.Properties) (pairs []objectfs.Pair) {
	for name, value := range headerFields(&p.Headers) {
		if *value != "" {
			pairs = append(pairs, objectfs.Pair{Name: name, Value: *value})
		}
	}
	for name, value := range p.Metadata {
		if !slices.Contains([]string{modeName, uidName, gidName, mtimeName, stampName}, name) {
			pairs = append(pairs, objectfs.Pair{Name: metadataPrefix + strings.ToLower(name), Value: value})
		}
	}
	slices.SortFunc(pairs, func(a, b objectfs.Pair) int { return cmp.Compare(a.Name, b.Name) })
	return pairs
}

// propertiesOf is the inverse of pairsOf.
func propertiesOf(pairs []objectfs.Pair) backends.Properties {
	p := backends.Properties{Metadata: map[string]string{}}
	fields := headerFields(&p.Headers)
	for _, pair := range pairs {
		if name, isMetadata := strings.CutPrefix(pair.Name, metadataPrefix); isMetadata {
			p.Metadata[name] = pair.Value
		} else if field := fields[pair.Name]; field != nil {
			*field = pair.Value
		}
	}
	return p
}

// stamp goes in the metadata of each object that the linked disk writes. If the reply is lost, it shows that the
// object is ours and not an outsider's, and which state of which inode it holds.
type stamp struct {
	nonce               string
	ino                 filesys.Ino
	changes, traitsHash uint64
	// extends is set if the object starts with the bytes of the one that it replaced, and states rely on that.
	extends bool
}

const stampFormat = "%s %x %x %x %t"

func (s stamp) String() string {
	return fmt.Sprintf(stampFormat, s.nonce, s.ino, s.changes, s.traitsHash, s.extends)
}

// stampOf returns an object's stamp, and reports whether the stamp has the given nonce.
func stampOf(e *backends.Entry, nonce string) (s stamp, ok bool) {
	if e == nil || nonce == "" {
		return s, false
	}
	_, err := fmt.Sscanf(e.Properties.Metadata[stampName], stampFormat, &s.nonce, &s.ino, &s.changes, &s.traitsHash,
		&s.extends)
	return s, err == nil && s.nonce == nonce
}
