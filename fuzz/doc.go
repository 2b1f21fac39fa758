// Package fuzz holds a fuzz target for every decoder in Coppice. The targets have the build tag
// fuzz. `make test` runs their seeds, and `make fuzz` explores.
package fuzz
