// Package fuse serves a disk to the kernel. It translates requests and holds no storage logic.
//
// A mount writes through, so a checkpoint needs nothing from the kernel. The kernel caches reads,
// attributes and missing names until the engine says that they changed, and checks permissions.
// Node ids are inode numbers, so a mount keeps no table of them and its memory does not grow with
// the files that the kernel knows.
//
// The package has two locks, one for the table of open files and one for the readers. Neither is held across a call.
package fuse
