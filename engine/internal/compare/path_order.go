package compare

import (
	"slices"
	"strings"
)

// sortByPath returns items in the order that their whole paths have as text. It builds none of those paths. Items
// with equal paths keep their order.
func sortByPath[T any](items []T, pathOf func(T) *Path) []T {
	root := &listing{}
	listings := map[*Path]*listing{nil: root}
	for i, item := range items {
		dir, name := pathOf(item).Split()
		in := listingOf(dir, listings)
		in.rows = append(in.rows, listingRow{key: name, item: i})
	}
	sorted := slices.Grow([]T(nil), len(items))
	root.walk(func(item int) { sorted = append(sorted, items[item]) })
	return sorted
}

// listing holds the items that are directly in one directory, and the subdirectories that lead to others.
type listing struct {
	rows    []listingRow
	subdirs map[string]*listing
}

// listingRow is the index of an item, or else a subdirectory. A subdirectory's key ends in a slash, and so sorts as
// the paths below it do.
type listingRow struct {
	key    string
	item   int
	subdir *listing
}

// listingOf returns a directory's listing, and adds it to its parent's if it is new. Equal paths share a listing.
func listingOf(dir *Path, known map[*Path]*listing) *listing {
	if known[dir] != nil {
		return known[dir]
	}
	parent := listingOf(dir.parent, known)
	if parent.subdirs == nil {
		parent.subdirs = map[string]*listing{}
	}
	if parent.subdirs[dir.name] == nil {
		subdir := &listing{}
		parent.subdirs[dir.name] = subdir
		parent.rows = append(parent.rows, listingRow{key: dir.name + "/", subdir: subdir})
	}
	known[dir] = parent.subdirs[dir.name]
	return known[dir]
}

func (l *listing) walk(visit func(item int)) {
	slices.SortStableFunc(l.rows, func(a, b listingRow) int { return strings.Compare(a.key, b.key) })
	for _, row := range l.rows {
		if row.subdir != nil {
			row.subdir.walk(visit)
		} else {
			visit(row.item)
		}
	}
}
