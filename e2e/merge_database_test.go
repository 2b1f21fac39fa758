//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestARenamedSQLiteDatabaseIsNeverMixedWithTheOtherSides(t *testing.T) {
	t.Parallel()
	s := serving(t)
	// With "die" it exits without closing the database, so that the log stays.
	const sql = `sql() { python3 -c '
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.argv[2:]:
    if statement == "die":
        os._exit(0)
    for row in db.execute(statement):
        print(*row)
db.close()' "$@"; }
`
	s.sh(sql + `mkdir work/d; sql work/d/a.db "pragma journal_mode=wal" "create table t(x)"
		coppice branch work other; coppice mount other other
		mv work/d work/e; sql work/e/a.db "insert into t values ('ours')" die; test -s work/e/a.db-wal
		sql other/d/a.db "create table u(x)" "insert into t values ('theirs')"`)
	s.fails("coppice merge other work", `work has it at "e/a.db"`)
	s.fails("coppice merge work other", `work has it at "e/a.db"`)
	s.sh("coppice merge work other --ours")
	for database, row := range map[string]string{"other/e/a.db": "ours", "other/d/a.db": "theirs"} {
		require.Equal(t, "ok\n"+row, s.sh(sql+`sql %s "pragma integrity_check" "select * from t"`, database))
	}
}
