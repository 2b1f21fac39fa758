//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// eightAttempts runs a script in eight branches at once, with its number as $1, and returns those in which it passed.
func (s *site) eightAttempts(script string) string {
	// No attempt goes on until all have started.
	barrier := fmt.Sprintf("set -e; touch %[1]s/started-$1\n"+
		"until [ $(ls %[1]s/started-* | wc -l) = 8 ]; do sleep 0.1; done\n", s.dir)
	require.NoError(s.t, os.WriteFile(s.path("attempt.sh"), []byte(barrier+script), 0o644))
	const fingerprint = "tar -C work --sort=name -cf - . | sha256sum"
	parent := s.sh(fingerprint)
	passed := s.sh(`coppice branch work attempt --count 8 > /dev/null
		for n in {1..8}; do
			(coppice run attempt-$n -- bash $PWD/attempt.sh $n &> log-$n && echo $n) &
		done | sort | xargs`)
	s.t.Log(s.sh("tail log-*"))
	require.Equal(s.t, parent, s.sh(fingerprint), "the parent is untouched")
	return passed
}

// mergeWinners merges attempts that have committed, and checks that the repository has all of their work.
func (s *site) mergeWinners(numbers ...int) {
	for _, n := range numbers {
		s.sh("coppice merge attempt-%d work", n)
	}
	s.sh("cd work; git fsck --strict; git gc -q --prune=now")
	for _, n := range numbers {
		require.Contains(s.t, s.sh("git -C work log --all --format=%%s"), fmt.Sprint("attempt ", n))
	}
}

func TestEightAttemptsOnAPythonProjectWithAnEditableInstall(t *testing.T) {
	need(t, "python3", "git")
	s := serving(t)
	s.sh(`cd work; mkdir -p src/shop; python3 -m venv .venv; git init -q
		printf '%%s\n' .venv __pycache__ '*.egg-info' > .gitignore
		printf 'def tax():\n    return 10\n\n\ndef discount():\n    return 1\n' > src/shop/__init__.py
		echo 'import shop; assert shop.tax() > 0 < shop.discount()' > check.py
		printf '%%s\n' '[project]' 'name = "shop"' 'version = "1"' \
			'[build-system]' 'requires = ["setuptools"]' 'build-backend = "setuptools.build_meta"' > pyproject.toml
		# The build borrows the tests' own setuptools, since a new environment's cannot make a wheel.
		PYTHONPATH=$(python3 -c 'import site; print(site.getsitepackages()[0])') \
			.venv/bin/pip --disable-pip-version-check install -q --no-build-isolation --no-index -e .
		grep -qx $PWD/src .venv/lib/*/site-packages/__editable__*.pth
		git add .; git commit -qm base; .venv/bin/python check.py`)

	require.Equal(t, "2 5 7", s.eightAttempts(`
		case $1 in
			2) sed -i 's/return 10$/return 20/' src/shop/__init__.py;;
			5) sed -i 's/return 1$/return 55/' src/shop/__init__.py;;
			7) .venv/bin/pip --disable-pip-version-check install -q --no-index `+s.path(s.makeWheel(1, 3))+`;;
			*) sed -i 's/return 10$/return -10/' src/shop/__init__.py;;
		esac
		.venv/bin/python check.py
		git commit -qa --allow-empty -m "attempt $1"`))
	require.Contains(t, s.sh("coppice diff work attempt-7"), "bulky")

	s.mergeWinners(2, 5, 7)
	require.Equal(t, "20 55 1",
		s.sh("work/.venv/bin/python -c 'import shop, bulky.m1; print(shop.tax(), shop.discount(), bulky.m1.version)'"))
}

func TestEightAttemptsOnAViteProjectWhoseDevServerIsRunning(t *testing.T) {
	need(t, "node", "git")
	s := serving(t)
	s.sh(`cd work; git init -q; echo node_modules > .gitignore; mkdir src node_modules
		ln -s $NODE_PATH/vite node_modules/vite
		echo '{"type": "module"}' > package.json
		echo '<script type="module" src="/src/shop.js"></script>' > index.html
		printf 'export const tax = 10\n\n// Prices\n\nexport const discount = 1\n' > src/shop.js
		git add .; git commit -qm base; coppice checkpoint work base`)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	address := listener.Addr().(*net.TCPAddr)
	require.NoError(t, listener.Close())
	const vite = "node node_modules/vite/bin/vite.js"
	s.keepRunning(fmt.Sprintf("cd work; exec %s --host 127.0.0.1 --strictPort --port %d", vite, address.Port))
	requireServed := func(lines ...string) {
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			response, err := http.Get(fmt.Sprintf("http://%s/src/shop.js", address))
			require.NoError(t, err)
			defer response.Body.Close()
			code := string(must(io.ReadAll(response.Body)))
			require.Subset(t, strings.Split(code, "\n"), lines)
		}, time.Minute, 50*time.Millisecond)
	}
	requireServed("export const tax = 10")
	s.awaitFile("work/node_modules/.vite/deps/_metadata.json") // That is the last that the server writes.

	require.Equal(t, "3 6", s.eightAttempts(`
		case $1 in
			3) sed -i 's/= 10$/= 20/' src/shop.js;;
			6) sed -i 's/= 1$/= 55/' src/shop.js;;
			*) echo 'export const' >> src/shop.js;;
		esac
		`+vite+` build --outDir node_modules/.cache/dist --emptyOutDir
		git commit -qam "attempt $1"`))

	s.mergeWinners(3, 6)
	requireServed("export const tax = 20", "export const discount = 55")
	s.sh("coppice rollback work@base")
	requireServed("export const tax = 10", "export const discount = 1")
}

// keepRunning starts a script, which must exec its last command, and kills it when the test ends.
func (s *site) keepRunning(script string) {
	cmd := s.command(script)
	require.NoError(s.t, cmd.Start())
	s.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
}
