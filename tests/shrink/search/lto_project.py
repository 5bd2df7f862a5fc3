"""A small program that is linked with LTO."""

import platform
import shlex

from compiler_opt.llvm import toolchain
from tests import helpers

# Constants fold most of each away, and its callers are in another module.
NAMES = ("mode", "kept", "needed", "free")
BODY = "{ if (m) { " + "emit(x ^ m); emit(m += x); " * 5 + "} emit(x); emit(x + N); return x; }"
MODES = "".join(
    f"int {name}(int x, int m) {BODY}\n".replace("N", str(n + 7)) for n, name in enumerate(NAMES)
)
CALLS = "".join(f"int {name}(int, int); {name}({name}(sum, 0), 0);" for name in NAMES)


def add_modes(root):
    """Gives `helpers.SOURCES` calls that only a link can inline."""
    helpers.edit(root / "src/main.cc", 'extern "C"', 'extern "C" __attribute__((noinline))')
    helpers.edit(root / "src/main.cc", "int main() {", f"int main() {{ {CALLS}")
    helpers.edit(root / "src/b/util.cc", "int third", f"{MODES}int third")


class LtoProject(helpers.Project):
    def __init__(self, root, lto, target=f"{platform.machine()}-linux-gnu"):  # noqa: B008
        compiler = toolchain.inspect(helpers.need("clang-22"))
        super().__init__(root, compiler, target, [f"-flto={lto}"])
        add_modes(root)
        self.link = [helpers.need("ld.lld-22"), "--gc-sections", "-e", "main"]
        self.plan = root / "plan"

    def commands(self):
        return [
            *super().commands()[:-1],
            [helpers.LAUNCHER, *self.link, *self.objects, "-o", "app"],
        ]

    def script(self):
        return " && ".join(map(shlex.join, [["cd", str(self.build_dir)], *self.commands()]))

    def extract(self):
        helpers.tool(
            "extract", build_command=self.script(), binary=self.binary, output_dir=self.corpus
        )

    def tune(self, compiles=24, **flags):
        flags = {"data_path": self.corpus, "output_path": self.plan, "num_workers": 2, **flags}
        done = helpers.tool("tune", max_compiles_per_module=compiles, **flags)
        return helpers.read_json(self.plan / "result.json") if done.returncode == 0 else done.stderr
