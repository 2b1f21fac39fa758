package s3gw

import (
	"cmp"
	"encoding/xml"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

var (
	retentionNames = map[engine.Retention]string{
		engine.NoRetention: "", engine.Governance: "GOVERNANCE", engine.Compliance: "COMPLIANCE",
	}
	holdNames = map[bool]string{true: "ON", false: "OFF"}
)

// lookupName returns the value that has a name. For an unknown name it returns an error with the given code.
func lookupName[T comparable](names map[T]string, name string, errorCode code) (value T, err error) {
	for value, known := range names {
		if name == known {
			return value, nil
		}
	}
	return value, failf(errorCode, "%.40q is not one of: %s",
		name, strings.TrimSpace(strings.Join(slices.Sorted(maps.Values(names)), " ")))
}

func (r *request) requireLockSettings() error {
	if !r.objects.Settings().ObjectLock {
		return failf(codeInvalidRequest, "the bucket does not have Object Lock turned on")
	}
	return nil
}

type retention struct {
	XMLName         xml.Name `xml:"Retention"`
	Mode            string
	RetainUntilDate string
	Unknown         *unknownElement `xml:",any"`
}

func (m retention) parse(errorCode code) (mode engine.Retention, until time.Time, err error) {
	mode, err = lookupName(retentionNames, m.Mode, errorCode)
	if err != nil || m.RetainUntilDate == "" {
		return mode, until, err
	}
	if until, err = time.Parse(time.RFC3339, m.RetainUntilDate); err != nil {
		err = failf(errorCode, "a retention's date must be like 2030-01-31T00:00:00Z")
	}
	return mode, until, err
}

// requestedLock returns the Object Lock that the headers ask for on a new object.
func (r *request) requestedLock() (lock engine.ObjectLock, err error) {
	asked := retention{
		Mode:            r.Header.Get("X-Amz-Object-Lock-Mode"),
		RetainUntilDate: r.Header.Get("X-Amz-Object-Lock-Retain-Until-Date"),
	}
	lock.Mode, lock.Until, err = asked.parse(gofakes3.ErrInvalidArgument)
	if err == nil {
		lock.Hold, err = lookupName(holdNames, cmp.Or(r.Header.Get("X-Amz-Object-Lock-Legal-Hold"), "OFF"),
			gofakes3.ErrInvalidArgument)
	}
	if err == nil && lock != (engine.ObjectLock{}) {
		err = r.requireLockSettings()
	}
	return lock, err
}

type lockSettings struct {
	XMLName           xml.Name `xml:"ObjectLockConfiguration"`
	ObjectLockEnabled string
	Default           *defaultRetention `xml:"Rule>DefaultRetention"`
}

type defaultRetention struct {
	Mode        string
	Days, Years *int
	Unknown     *unknownElement `xml:",any"`
}

func (r *request) getLockSettings() error {
	settings := r.objects.Settings()
	if !settings.ObjectLock {
		return failf(codeNoLockSettings, "the bucket does not have Object Lock turned on")
	}
	type rule struct{ DefaultRetention defaultRetention }
	message := struct {
		ObjectLockEnabled string
		Rule              *rule
	}{ObjectLockEnabled: "Enabled"}
	if d := settings.Default; d.Days > 0 {
		message.Rule = &rule{defaultRetention{Mode: retentionNames[d.Mode], Days: &d.Days}}
	} else if d.Years > 0 {
		message.Rule = &rule{defaultRetention{Mode: retentionNames[d.Mode], Years: &d.Years}}
	}
	return r.replyXML("ObjectLockConfiguration", message)
}

func (r *request) putLockSettings() (err error) {
	var message lockSettings
	var d engine.DefaultRetention
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	} else if message.ObjectLockEnabled != "Enabled" {
		return failf(gofakes3.ErrMalformedXML, "Object Lock can only be Enabled")
	} else if rule := message.Default; rule != nil {
		if d.Mode, err = lookupName(retentionNames, rule.Mode, gofakes3.ErrMalformedXML); err != nil {
			return err
		}
		if d.Mode == engine.NoRetention || (rule.Days == nil) == (rule.Years == nil) {
			return failf(gofakes3.ErrMalformedXML, "a default retention must have a mode, and either days or years")
		}
		d.Days, d.Years = *cmp.Or(rule.Days, new(0)), *cmp.Or(rule.Years, new(0))
	}
	if err := r.objects.SetObjectLock(r.Context(), d); err != nil {
		return recode(err, engine.ErrInvalid, codeBadRetention)
	}
	return r.reply(http.StatusOK)
}

func (r *request) lockOfVersion() (engine.ObjectLock, error) {
	if err := r.requireLockSettings(); err != nil {
		return engine.ObjectLock{}, err
	}
	d, err := r.describe(false)
	return d.Lock, err
}

func (r *request) getRetention() error {
	lock, err := r.lockOfVersion()
	if err != nil {
		return err
	}
	if lock.Mode == engine.NoRetention {
		return failf(codeNoLock, "the version has no retention")
	}
	return r.replyXML("Retention", retention{
		Mode: retentionNames[lock.Mode], RetainUntilDate: lock.Until.UTC().Format(time.RFC3339Nano),
	})
}

func (r *request) putRetention() error {
	var message retention
	if err := r.objects.Writable(); err != nil {
		return err
	}
	if err := r.requireLockSettings(); err != nil {
		return err
	}
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	mode, until, err := message.parse(gofakes3.ErrMalformedXML)
	if err != nil {
		return err
	}
	return r.changeVersion(http.StatusOK, func(ref engine.ObjectRef) (engine.Object, error) {
		return r.objects.SetRetention(ref, mode, until, r.bypassesGovernance())
	})
}

type legalHold struct {
	XMLName xml.Name `xml:"LegalHold"`
	Status  string
}

func (r *request) getLegalHold() error {
	lock, err := r.lockOfVersion()
	if err != nil {
		return err
	}
	return r.replyXML("LegalHold", legalHold{Status: holdNames[lock.Hold]})
}

func (r *request) putLegalHold() error {
	var message legalHold
	if err := r.objects.Writable(); err != nil {
		return err
	}
	if err := r.requireLockSettings(); err != nil {
		return err
	}
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	on, err := lookupName(holdNames, message.Status, gofakes3.ErrMalformedXML)
	if err != nil {
		return err
	}
	return r.changeVersion(http.StatusOK, func(ref engine.ObjectRef) (engine.Object, error) {
		return r.objects.SetLegalHold(ref, on)
	})
}
