//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRealWorkIsIntactInABranchAfterACrash(t *testing.T) {
	need(t, "git", "go", "python3", "npm", "node", "sqlite3")
	s := serving(t)
	s.sh(`tar -C "$(go env GOROOT)" -chf src.tar src; cd work; tar -xf ../src.tar
		git init -q; git add src; git -c gc.auto=0 commit -qm source; git fsck --strict`)
	s.sh(`mkdir work/hello; cd work/hello; go mod init hello
		echo 'package main; func main() { println("built") }' > main.go
		GOCACHE=$PWD/cache GOTMPDIR=$PWD go build; ./hello`)
	s.sh(`mkdir -p wheel/greet-1.dist-info; cd wheel; echo 'print("installed")' > greet.py
		printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' > greet-1.dist-info/METADATA
		printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > greet-1.dist-info/WHEEL
		touch greet-1.dist-info/RECORD; python3 -m zipfile -c ../greet-1-py3-none-any.whl *; cd ..
		python3 -m venv work/venv
		work/venv/bin/pip --disable-pip-version-check install --no-index greet-1-py3-none-any.whl`)
	s.sh(`mkdir package work/app; echo '{"name": "greet", "version": "1.0.0", "bin": "index.js"}' > package/package.json
		printf '#!/usr/bin/env node\nconsole.log("required")\n' > package/index.js; tar -czf greet.tgz package
		cd work/app; echo '{}' > package.json
		npm install --offline --no-audit --no-fund --no-update-notifier --cache ../npm-cache ../../greet.tgz`)
	s.sh(`sqlite3 work/db 'pragma journal_mode=wal; create table t(writer, body)'
		for writer in 1 2 3 4; do
			for i in $(seq 50); do echo "insert into t values($writer, randomblob(3000));"
			done | sqlite3 -bail -cmd '.timeout 60000' work/db &
		done; wait`)

	s.sh("coppice branch work copy; rm -rf work/hello work/src/net; coppice rm --force work")
	s.crash()
	s.sh(`coppice mount copy copy; cd copy; tar --compare -f ../src.tar; git fsck --strict; git diff --exit-code HEAD`)
	require.Equal(t, "built\ninstalled\nrequired\nok\n200", s.sh(`cd copy; hello/hello; venv/bin/python -m greet
		app/node_modules/.bin/greet; sqlite3 db 'pragma integrity_check; select count(*) from t'`))
	s.sh("coppice check")
}
