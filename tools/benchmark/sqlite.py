"""SQLite's shell: two files, one of them of a quarter of a million lines."""

from __future__ import annotations

import pathlib
import shutil

from tools.benchmark import packages, projects

_MAKEFILE = """CFLAGS = {flags} -DSQLITE_ENABLE_FTS5 -DSQLITE_ENABLE_RTREE
sqlite3: sqlite3.o shell.o
\t$(CC) $(CFLAGS) {link_flags} $^ -lm -o $@
clean:
\trm -f sqlite3 *.o
"""
SCRIPT = """
create table t(a integer primary key, b text, c real);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 30000)
  insert into t select i, printf('%05d x', i * 7919 % 10007), i / 7.0 from n;
create index by_b on t(b);
select count(*), sum(c), max(b) from t where b like '0%1 x';
select b, count(*) n from t group by b order by n desc, b limit 3;
create virtual table words using fts5(text);
insert into words select b from t where a < 2000;
select count(*) from words where words match 'x';
select json_group_array(a) from t where a < 5;
"""


class Sqlite(projects.Checkout):
    """Its sources are joined as SQLite ships them, which needs tclsh."""

    def __init__(self, work: pathlib.Path) -> None:
        super().__init__(packages.Project("sqlite3", programs=["sqlite3"], language="C"), work)

    def fetch(self) -> None:
        super().fetch()
        if not (self.source / "shell.c").exists():
            projects.run(["./configure", "--enable-fts5", "--disable-tcl"], self.source)
            projects.run(["make", "sqlite3.c", "shell.c"], self.source)

    def configure(
        self, build: pathlib.Path, *, launcher: bool = False, plan: pathlib.Path | None = None
    ) -> None:
        shutil.rmtree(build, ignore_errors=True)
        build.mkdir(parents=True)
        for name in ("sqlite3.c", "sqlite3.h", "sqlite3ext.h", "shell.c"):
            shutil.copy(self.source / name, build)
        flags = "-w -Os" if self.is_advised else f"{projects.COMPILE_FLAGS} {self.flags}"
        text = _MAKEFILE.format(
            flags=flags, link_flags="" if self.is_advised else projects.LINK_FLAGS
        )
        compiler = f"{projects.LAUNCHER} {projects.CC}" if launcher else projects.CC
        (build / "Makefile").write_text(f"CC = {compiler}\n{text}")

    def _build_words(self, build: pathlib.Path) -> list[str]:
        return ["make", f"-j{projects.WORKERS}"]

    def behaviour(self, build: pathlib.Path) -> str:
        return projects.run([*self.programs(build), "-bail"], stdin=SCRIPT)
