"""A small Make project that knows nothing of this package."""

import shlex
import subprocess
import sys

import pytest

from compiler_opt.llvm import objects
from tests import helpers
from tests.shrink.search import lto_project

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="builds and runs ELF programs")
# The heuristic inlines `mix`, which has few instructions and many bytes. -O2 unrolls the loop.
_BULK = (
    "static long long mix(long long x) { return (x ^ 0x123456789abcdef) * 0x23456789abcdef1 >> 9; }"
    "int bulk(int x) { for (int i = 0; i < 30; i++) emit(x * i);"
    + "emit(x = mix(x));" * 9
    + "return x; }\n"
)
_MAKEFILE = """CXX = clang++-22
CXXFLAGS = {flags}
app: {objects}
\t{link} $^ -o $@
%.o: %.cc
\t$(CXX) $(CXXFLAGS) -fno-exceptions -c $< -o $@
"""


class MakeProject:
    def __init__(self, root, flags="-O2", link="$(CXX) $(CXXFLAGS) -nostdlib++"):
        helpers.need("clang++-22"), helpers.need("ld.lld-22"), helpers.need("make")
        self.root, self.binary, self.plan = root, root / "app", root / "plan"
        for name, text in helpers.SOURCES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        lto_project.add_modes(root)
        helpers.edit(root / "src/main.cc", "int main() {", "int main() { int bulk(int); bulk(sum);")
        helpers.edit(root / "src/b/util.cc", "int third", f"{_BULK}int third")
        names = " ".join(name[:-2] + "o" for name in helpers.SOURCES if name.endswith(".cc"))
        (root / "Makefile").write_text(_MAKEFILE.format(flags=flags, objects=names, link=link))

    def make(self, plan=None, policy=""):
        launcher = [f"CXX={helpers.LAUNCHER} clang++-22"] if plan else []
        env = {"COMPILER_OPT_PLAN": plan or "", "COMPILER_OPT_POLICY": policy}
        env["COMPILER_OPT_STRICT"] = 1
        assert not helpers.run(["make", "-B", *launcher], cwd=self.root, env=env).stderr
        return objects.text_size(str(self.binary))

    def same_status(self):
        """A test command that holds the program to what it returns as shipped."""
        self.make()
        return f"{shlex.quote(str(self.binary))}; test $? = {subprocess.call([self.binary])}"

    def flags(self, **flags):
        flags.setdefault("gin", helpers.QUICK_SHRINK)
        return {"build_command": "make -B", "binary": "app", "output_path": "plan", **flags}

    def shrink(self, *arguments, ok=True, **flags):
        return helpers.tool("shrink", *arguments, ok=ok, cwd=self.root, **self.flags(**flags))

    def result(self):
        return helpers.read_json(self.plan / "result.json")

    def trials(self):
        return {" ".join(row["names"]): row for row in self.result()["flags"]}

    def plan_files(self):
        paths = (path for path in self.plan.rglob("*") if ".search" not in path.parts)
        return {path.relative_to(self.plan): path.read_bytes() for path in paths if path.is_file()}
