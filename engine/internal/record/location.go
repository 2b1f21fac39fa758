package record

// IsCopyOf reports whether a file that was once at another location has been copied since. A snapshot of a whole file
// system or machine does not show here.
func (l *Location) IsCopyOf(was *Location) bool {
	return was != nil && (l.GetInode() != was.GetInode() || l.GetBornUnixNano() != was.GetBornUnixNano())
}

// IsUnchangedSince reports whether it is the same file, on the same machine and in the same boot. Whoever has the lock
// on its directory then knows that the directory's last server has gone.
func (l *Location) IsUnchangedSince(was *Location) bool {
	return !l.IsCopyOf(was) && l.GetBoot() != "" && l.GetBoot() == was.GetBoot() && l.GetDevice() == was.GetDevice()
}
