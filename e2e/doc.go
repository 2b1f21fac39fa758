// Package e2e tests the built program against the kernel and real clients. The tests need root,
// and have the build tag e2e; `make e2e` runs them.
package e2e
