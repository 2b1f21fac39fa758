//go:build fuzz

package catalog

import "github.com/coppicefs/coppice/engine/internal/record"

// ApplyToSample adds one disk to an empty catalog, and then applies an op that may be damaged.
func (c *Catalog) ApplyToSample(op *record.Op) error {
	c.Lock()
	defer c.Unlock()
	if err := c.addDefaultTenant(); err != nil {
		return err
	}
	if err := c.set(&record.Entry{Id: 2, Tenant: record.DefaultTenant, Name: "a"}); err != nil {
		return err
	}
	return c.apply(op)
}
