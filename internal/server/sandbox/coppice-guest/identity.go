package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/coppicefs/coppice/internal/server/sandbox/internal/guest"
)

// These files are in agentDir.
const reportFile, authorityFile, bundleFile, machineIDFile = "report.json", "ca.crt", "ca-bundle.crt", "machine-id"

func setClock(now time.Time) error {
	return unix.ClockSettime(unix.CLOCK_REALTIME, new(unix.NsecToTimespec(now.UnixNano())))
}

// applyIdentity gives the guest its identity. It tries every step, even after one has failed.
func applyIdentity(id guest.Identity) error {
	var bootErr error
	// Two forks must not share a boot id, but a guest that is only resumed has not booted again.
	if was, _ := os.ReadFile(machineIDFile); string(was) != id.MachineID+"\n" {
		bootID, err := os.ReadFile("/proc/sys/kernel/random/uuid")
		bootErr = errors.Join(err, overlayFile("/proc/sys/kernel/random/boot_id", "boot-id", string(bootID)))
	}
	return errors.Join(bootErr, unix.Sethostname([]byte(id.Hostname)),
		replace(reportFile, id.Report), replace(authorityFile, id.Authority),
		overlayFile("/etc/machine-id", machineIDFile, id.MachineID+"\n"),
		overlayFile("/etc/hostname", "hostname", id.Hostname+"\n"))
}

// reseed makes the kernel's random generator take in entropy now, and not at its next scheduled reseed.
func reseed(random *os.File, entropy []byte) error {
	pool := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy))) // This is a struct rand_pool_info.
	pool = append(binary.NativeEndian.AppendUint32(pool, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), unix.RNDADDENTROPY,
		uintptr(unsafe.Pointer(&pool[0]))); errno != 0 {
		return errno
	}
	return unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0)
}

func replace(path, text string) error {
	if err := os.WriteFile(path+"~", []byte(text), 0o644); err != nil {
		return err
	}
	return os.Rename(path+"~", path)
}

// overlayFile writes a file in agentDir, and bind-mounts it over a path if that exists. The root disk is not changed.
func overlayFile(path, name, text string) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(text)
	ours, _ := f.Stat() // SameFile reports false for nil.
	if there, statErr := os.Stat(path); err != nil || statErr != nil || os.SameFile(ours, there) {
		return err
	}
	return unix.Mount(name, path, "", unix.MS_BIND, "")
}

// bundle tracks the file that joins the system's certificates with the proxy's. Either may change between commands.
var bundle struct {
	sync.Mutex
	madeFrom string
}

func refreshBundle() error {
	bundle.Lock()
	defer bundle.Unlock()
	sources := []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", authorityFile}
	stamp := ""
	for _, path := range sources {
		if info, err := os.Stat(path); err == nil {
			stamp += fmt.Sprint(info.ModTime(), info.Size())
		}
	}
	if stamp == bundle.madeFrom {
		return nil
	}
	var all []byte
	for _, path := range sources {
		text, _ := os.ReadFile(path) // A system has at most one of the first two.
		all = append(append(all, text...), '\n')
	}
	err := replace(bundleFile, string(all))
	if err == nil {
		bundle.madeFrom = stamp
	}
	return err
}

func environment() []string {
	env := []string{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"COPPICE_REPORT=" + agentDir + "/" + reportFile,
	}
	for value, names := range map[string][]string{
		"http://" + localProxy.String(): {"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"},
		"localhost,127.0.0.1,::1":       {"no_proxy", "NO_PROXY"},
		agentDir + "/" + bundleFile: {
			"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT",
			"REQUESTS_CA_BUNDLE",
		},
	} {
		for _, name := range names {
			env = append(env, name+"="+value)
		}
	}
	return env
}
