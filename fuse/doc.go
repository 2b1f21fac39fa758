// Package fuse serves a disk to the kernel. It translates requests and holds no storage logic.
//
// A mount writes through, so a checkpoint needs nothing from the kernel. The kernel caches reads,
// attributes and missing names until the engine says that they changed, and checks permissions.
// Node ids are inode numbers, so a mount keeps no table of them and its memory does not grow with
// the files that the kernel knows.
//
// A mount can move to another process: see Suspend, Export and Inherit. No lock is held across a call to the session.
package fuse
