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

// These are in home.
const reportFile, authorityFile, bundleFile = "report.json", "ca.crt", "ca-bundle.crt"

func setClock(now time.Time) error {
	return unix.ClockSettime(unix.CLOCK_REALTIME, new(unix.NsecToTimespec(now.UnixNano())))
}

func become(id guest.Identity) error {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	return errors.Join(err, unix.Sethostname([]byte(id.Hostname)),
		replace(reportFile, id.Report), replace(authorityFile, id.Authority),
		cover("/etc/machine-id", "machine-id", id.MachineID+"\n"), cover("/etc/hostname", "hostname", id.Hostname+"\n"),
		cover("/proc/sys/kernel/random/boot_id", "boot-id", string(bootID)))
}

// reseed has the kernel's generator take in the bytes now, and not at its next turn.
func reseed(random *os.File, entropy []byte) error {
	pool := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy))) // a struct rand_pool_info
	pool = append(binary.NativeEndian.AppendUint32(pool, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool[0]))); errno != 0 {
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

// cover writes a file in home, and shows it at a path if that exists. The root disk stays as it was.
func cover(path, own, text string) error {
	f, err := os.OpenFile(own, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(text)
	ours, _ := f.Stat() // nil is the same as nothing
	if there, missing := os.Stat(path); err != nil || missing != nil || os.SameFile(ours, there) {
		return err
	}
	return unix.Mount(own, path, "", unix.MS_BIND, "")
}

// bundle is the system's certificates and the proxy's. Either may change between commands.
var bundle struct {
	sync.Mutex
	madeFrom string
}

func refreshBundle() error {
	bundle.Lock()
	defer bundle.Unlock()
	sources, stamp := []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", authorityFile}, ""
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
		text, _ := os.ReadFile(path) // a system has at most one of its own
		all = append(append(all, text...), '\n')
	}
	err := replace(bundleFile, string(all))
	if err == nil {
		bundle.madeFrom = stamp
	}
	return err
}

func environment() []string {
	env := []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root", "COPPICE_REPORT=" + home + "/" + reportFile}
	for value, names := range map[string][]string{
		"http://" + localProxy:    {"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"},
		"localhost,127.0.0.1,::1": {"no_proxy", "NO_PROXY"},
		home + "/" + bundleFile:   {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"},
	} {
		for _, name := range names {
			env = append(env, name+"="+value)
		}
	}
	return env
}
