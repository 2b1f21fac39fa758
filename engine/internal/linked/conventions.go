package linked

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/coppicefs/coppice/engine/internal/record"
)

// This file has the ways in which tools keep a file's attributes in an object's metadata. A disk reads all of them.
// When it rewrites an object, it updates each that the object has, in the form that it had.

// s3fs and rclone share these names. s3fs writes a mode in decimal, and rclone in octal. A time is in seconds, except
// that rclone uses RFC 3339 on GCS and Azure.
const (
	modeName  = "mode"
	uidName   = "uid"
	gidName   = "gid"
	mtimeName = "mtime"
)

const (
	rcloneChecksum = "md5chksum"
	// s3cmdAttrs holds pairs such as mode:33188/uid:0, with the four names above.
	s3cmdAttrs = "s3cmd-attrs"
	// gsutil and gcloud write a mode as three octal digits, and a time as whole seconds.
	gsutilMode  = "goog-reserved-posix-mode"
	gsutilUID   = "goog-reserved-posix-uid"
	gsutilGID   = "goog-reserved-posix-gid"
	gsutilMtime = "goog-reserved-file-mtime"
	// gcsfuse writes a time in RFC 3339, and a symbolic link's target in the metadata of an empty object.
	gcsfuseMtime  = "gcsfuse_mtime"
	gcsfuseTarget = "gcsfuse_symlink_target"
	// maxTargetBytes keeps a record of an object, with such a target, within one item of a tree.
	maxTargetBytes = 512
)

// symlinkFlags are "true" on an object whose bytes are a target. They are blobfuse's and gcloud's.
var symlinkFlags = []string{"is_symlink", "goog-reserved-file-is-symlink"}

func typeOf(t *record.Traits) uint32 { return t.GetMode() & syscall.S_IFMT }

// readTraits replaces default traits with whatever the metadata gives.
func readTraits(m map[string]string, t *record.Traits) {
	if permissions, err := strconv.ParseUint(m[gsutilMode], 8, 12); err == nil {
		t.Mode = typeOf(t) | uint32(permissions)
	}
	readID(m[gsutilUID], &t.Uid)
	readID(m[gsutilGID], &t.Gid)
	readTime(m[gsutilMtime], t)
	for _, fields := range []map[string]string{parseS3cmd(m[s3cmdAttrs]), m} {
		readMode(fields[modeName], t)
		readID(fields[uidName], &t.Uid)
		readID(fields[gidName], &t.Gid)
		readTime(fields[mtimeName], t)
	}
	readTime(m[gcsfuseMtime], t) // gcsfuse keeps the others when it changes a file, and does not update them.

	if typeOf(t) == syscall.S_IFDIR {
		return
	}
	if target := m[gcsfuseTarget]; len(target) <= maxTargetBytes && !strings.Contains(target, "\x00") {
		t.Target = strings.ToValidUTF8(target, "?")
	}
	flagged := slices.ContainsFunc(symlinkFlags, func(name string) bool { return strings.EqualFold(m[name], "true") })
	if typeOf(t) == syscall.S_IFREG && (flagged || t.GetTarget() != "") {
		t.Mode = syscall.S_IFLNK | 0o777
	}
}

func readID(text string, id *uint32) {
	if n, err := strconv.ParseUint(text, 10, 32); err == nil {
		*id = uint32(n)
	}
}

// readMode can turn a file into a symbolic link, but makes no other change of type.
func readMode(text string, t *record.Traits) {
	mode, base := parseMode(text, typeOf(t) == syscall.S_IFDIR)
	if base == 0 {
		return
	}
	if mode&syscall.S_IFMT == syscall.S_IFLNK && typeOf(t) == syscall.S_IFREG {
		t.Mode = mode
	}
	t.Mode = typeOf(t) | mode&^syscall.S_IFMT
}

// parseMode returns a mode and the base that it is in, which is zero if the text is not a mode. Only a directory's can
// be read both ways: 41777 is a symbolic link's in decimal.
func parseMode(text string, isDir bool) (mode uint32, base int) {
	for _, base := range []int{10, 8} {
		mode, err := strconv.ParseUint(text, base, 16)
		kind := mode & syscall.S_IFMT
		if err == nil && (kind == syscall.S_IFREG || kind == syscall.S_IFDIR || kind == syscall.S_IFLNK && !isDir) {
			return uint32(mode), base
		}
	}
	return 0, 0
}

// readTime leaves a directory's time alone, since that changes with every entry.
func readTime(text string, t *record.Traits) {
	if text == "" || typeOf(t) == syscall.S_IFDIR {
		return
	}
	if at, err := time.Parse(time.RFC3339Nano, text); err == nil {
		t.ModifiedSeconds, t.ModifiedNanos = at.Unix(), int64(at.Nanosecond())
		return
	}
	whole, fraction, _ := strings.Cut(text, ".")
	seconds, errSeconds := strconv.ParseInt(whole, 10, 40)
	nanos, errNanos := strconv.ParseUint((fraction + "000000000")[:9], 10, 32)
	if errSeconds == nil && errNanos == nil {
		t.ModifiedSeconds, t.ModifiedNanos = seconds, int64(nanos)
	}
}

func parseS3cmd(text string) map[string]string {
	fields := map[string]string{}
	for pair := range strings.SplitSeq(text, "/") {
		if name, value, found := strings.Cut(pair, ":"); found {
			fields[name] = value
		}
	}
	return fields
}

// editS3cmd changes s3cmd's attributes, if the metadata has them.
func editS3cmd(m map[string]string, edit func(fields map[string]string)) {
	if m[s3cmdAttrs] == "" {
		return
	}
	fields := parseS3cmd(m[s3cmdAttrs])
	edit(fields)
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		pairs = append(pairs, name+":"+fields[name])
	}
	m[s3cmdAttrs] = strings.Join(pairs, "/")
}

// dropChecksums removes other tools' checksums of an object's content.
func dropChecksums(m map[string]string) {
	delete(m, rcloneChecksum)
	editS3cmd(m, func(fields map[string]string) { delete(fields, "md5") })
}

// writeTraits puts traits in an object's metadata. Defaults are those of a file whose metadata gives none.
func writeTraits(m map[string]string, t, defaults *record.Traits) {
	mode, uid, gid := fmt.Sprint(t.GetMode()), fmt.Sprint(t.GetUid()), fmt.Sprint(t.GetGid())
	modified := time.Unix(t.GetModifiedSeconds(), t.GetModifiedNanos()).UTC()
	isDir, seconds := typeOf(t) == syscall.S_IFDIR, fmt.Sprint(modified.Unix())
	update := func(name, value string) {
		if _, found := m[name]; found {
			m[name] = value
		}
	}
	update(gsutilMode, fmt.Sprintf("%03o", t.GetMode()&0o777))
	update(gsutilUID, uid)
	update(gsutilGID, gid)
	editS3cmd(m, func(fields map[string]string) {
		if fields[uidName] != uid || fields[gidName] != gid { // s3cmd goes by the names, if it has them.
			delete(fields, "uname")
			delete(fields, "gname")
		}
		fields[modeName], fields[uidName], fields[gidName], fields[mtimeName] = mode, uid, gid, seconds
	})
	if typeOf(t) == syscall.S_IFLNK {
		update(gcsfuseTarget, t.GetTarget())
	} else if len(m[gcsfuseTarget]) <= maxTargetBytes { // With a longer target, a link shows as an empty file.
		delete(m, gcsfuseTarget)
		maps.DeleteFunc(m, func(name, _ string) bool { return slices.Contains(symlinkFlags, name) })
	}

	// s3fs always writes a mode, and rclone writes only a time unless it is asked for more. s3cmd needs neither.
	onlyTime := m[mtimeName]+m[s3cmdAttrs] != "" && m[modeName] == ""
	if _, base := parseMode(m[modeName], isDir); base == 8 || onlyTime {
		mode = strconv.FormatUint(uint64(t.GetMode()), 8)
	}
	atDefaults := t.GetMode() == defaults.GetMode() && t.GetUid() == defaults.GetUid() &&
		t.GetGid() == defaults.GetGid()
	if !onlyTime || !atDefaults || m[uidName]+m[gidName] != "" {
		m[modeName], m[uidName], m[gidName] = mode, uid, gid
	}
	if isDir {
		return
	}
	update(gsutilMtime, seconds)
	update(gcsfuseMtime, modified.Format(time.RFC3339Nano))
	if _, err := time.Parse(time.RFC3339Nano, m[mtimeName]); err == nil {
		m[mtimeName] = modified.Format(time.RFC3339Nano)
	} else {
		m[mtimeName] = fmt.Sprintf("%s.%09d", seconds, modified.Nanosecond())
	}
}
