package volume

import "slices"

// Two kernels that map one file for writing each write whole pages over the other's changes, and FUSE does not say when
// a file is mapped. So the sessions that have a file open for writing are ranked, and only the first may map it.

// rankWriter ranks a file that has just been opened for writing. A session keeps its rank for as long as it has the
// inode open for writing at all. The order of opens is lost with a connection, so a file that is opened again has rank
// zero, and ties with any other such file. It needs the volume locked for writing.
func (f *File) rankWriter() {
	v := f.session.volume
	if _, reopened := v.reconnecting[f.session]; reopened {
		return
	}
	var last uint64
	for _, other := range v.open[f.ino] {
		if other != f && other.writable && other.session == f.session {
			f.writerRank = other.writerRank
			return
		}
		last = max(last, other.writerRank)
	}
	f.writerRank = last + 1
}

// hasOtherWriter returns vfs.Attr.OtherWriter. It needs the volume's lock.
func (f *File) hasOtherWriter() bool {
	v := f.session.volume
	if !f.writable {
		return false
	}
	for away := range v.reconnecting { // A crash may have lost the record of which files it has open.
		if away != f.session && !away.readOnly {
			return true
		}
	}
	return slices.ContainsFunc(v.open[f.ino], func(other *File) bool {
		return other.writable && other.session != f.session && other.writerRank <= f.writerRank
	})
}
