"""Runs the commands as a user would, and builds a small real program for them."""

import importlib
import json
import os
import pathlib
import shutil
import subprocess
import sys
import time

import gin
import numpy as np
import psutil
import pytest

from compiler_opt.data.snapshot import manifest, records, shares
from compiler_opt.llvm import protocol, toolchain
from compiler_opt.policies import inputs, network, storage
from compiler_opt.problems import support

NEED_ALL_TOOLS = "COMPILER_OPT_TESTS_NEED_ALL_TOOLS"
ROOT = pathlib.Path(__file__).parents[1]
# Without the trials that few tests are about.
QUICK_SHRINK = [
    "Tune.llvm_options=False",
    "Tune.attributes=False",
    "Tune.share_for_extra_flags=0",
    "Compile.inline=True",
]
LAUNCHER = os.path.join(os.path.dirname(sys.executable), "compiler-opt-cc")


def need(tool):
    path = shutil.which(tool)
    if path is None:
        (pytest.fail if os.environ.get(NEED_ALL_TOOLS) else pytest.skip)(f"{tool} is not installed")
    return path


def command(name, *arguments, gin=(), **flags):
    words = [sys.executable, "-m", f"compiler_opt.tools.{name}", *map(str, arguments)]
    return words + [f"--{k}={v}" for k, v in flags.items()] + [f"--gin_bindings={b}" for b in gin]


def run(words, *, ok=True, env=None, **options):
    done = subprocess.run(
        list(map(os.fspath, words)),
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        errors="replace",
        timeout=400,
        **options,
    )
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def tool(name, *arguments, ok=True, env=None, cwd=None, **flags):
    return run(command(name, *arguments, **flags), ok=ok, env=env, cwd=cwd)


def invoke(name, *arguments, **flags):
    """As `tool`, in this process, which has TensorFlow loaded already."""
    module = importlib.import_module(f"compiler_opt.tools.{name}")
    try:
        module.COMMAND.invoke(module.main, command(name, *arguments, **flags)[3:])
    finally:
        gin.clear_config()


def error_of(name, *arguments, **flags):
    return tool(name, *arguments, ok=False, **flags).stderr


def read_json(path):
    return json.loads(path.read_text())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_naming(text):
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if str(text) in " ".join(p.info["cmdline"] or ())]


def stored_tensors(path):
    """A snapshot's elements as TensorProtos, read without TensorFlow."""
    found = manifest.load(str(path))
    found.verify()
    blocks = (block for block in found.blocks() if block.elements)
    return [tensor for block in blocks for (tensor,) in shares.elements_of(found, block)]


def as_tensors(values):
    return list(map(records.string_tensor, values))


def examples(path):
    """A snapshot's traces by module, through TensorFlow's parser."""
    from compiler_opt.data import snapshot
    from compiler_opt.data.tf_import import tf

    parsed = list(map(tf.train.SequenceExample.FromString, snapshot.read(path).as_numpy_iterator()))
    named = {os.fsdecode(e.context.feature["module_name"].bytes_list.value[0]): e for e in parsed}
    assert len(named) == len(parsed)
    return named


def column(example, name):
    steps = example.feature_lists.feature_list[name].feature
    return [value for step in steps for value in getattr(step, step.WhichOneof("kind")).value]


def threshold_policy(path, threshold, feature="cost_estimate", kind="int64_t"):
    """Saves a policy that inlines when a feature is below a threshold."""
    layer = np.array([[0.0, -1.0]]), np.array([0.0, np.arcsinh(threshold)])
    spec = protocol.TensorSpec(feature, kind, (1,))
    storage.save(network.Network((spec,), np.zeros(1), np.ones(1), (layer,)), str(path))
    return str(path)


def random_policy(path, compiler, problem, seed=0):
    """Saves an untrained network over all that a compiler offers for a problem."""
    from compiler_opt.training import initialisation

    features = tuple(s for s in support.of(compiler, problem).features if "default" not in s.name)
    width = inputs.Inputs(features, problem=problem).shape[-1]
    layers = initialisation.initial_layers([width, 6, len(problem.score_weights)], seed)
    policy = network.Network(features, np.zeros(width), np.ones(width), layers, problem=problem)
    storage.save(policy, str(path))
    return str(path)


def _crowded(name, count):
    values = [f"v{number}" for number in range(count)]
    first = "".join(f"unsigned {v} = p[{n}] * x;" for n, v in enumerate(values))
    steps = "".join(
        f"{v} += {values[n - 1]} ^ (x >> {n % 5});"
        f"if ({v} & {1 << n % 3}) {values[n - 3]} -= mix({v});"
        for n, v in enumerate(values)
    )
    return (
        f"unsigned {name}(volatile unsigned *p, unsigned x) {{ {first} "
        f"while (x--) {{ {steps} }} return {' + '.join(values)}; }}\n"
    )


# More values are live at once than there are registers.
def crowded_source(values=18):
    return (
        "__attribute__((weak)) unsigned mix(unsigned x) { return x * 2654435761u >> 7; }\n"
        + _crowded("first", 9)
        + _crowded("second", values)
        + "unsigned table[20] = {3, 1, 4, 1, 5, 9, 2, 6};"
        + "int main(void) { return (first(table, 7) + second(table, 5)) % 251; }"
    )


def crowded_corpus(root, compiler, *flags):
    """Writes `crowded_source` as m.c, and returns its corpus."""
    (root / "m.c").write_text(crowded_source())
    words = [*toolchain.driver(compiler.path), "--target=x86_64-linux-gnu", "-Oz", *flags]
    entry = {"directory": str(root), "file": "m.c", "arguments": [*words, "-c", "m.c"]}
    (root / "compile_commands.json").write_text(json.dumps([entry]))
    tool("extract", input=root, output_dir=root / "corpus")
    return root / "corpus"


_HEADER = """
extern "C" void emit(int);
template <int N> struct Stage {
  int total = 0;
  void add(int x) { emit(x + N); total += x * N; emit(total); }
  void finish(int x) { if (x > N) emit(total); emit(x ^ N); add(x); }
};
inline int shared(int x) { emit(x); emit(x + 1); emit(x * 7); emit(x - 9); return x * x; }
"""
SOURCES = {
    "src/stage.h": _HEADER,
    "src/a/util.cc": """#include "../stage.h"
int first(int x) { Stage<2> s; s.finish(x); return s.total + shared(x); }
int second(int x) { Stage<3> s; s.finish(x); return s.total; }
int never_called(int x) { Stage<11> s; s.finish(x); return s.total; }
""",
    "src/b/util.cc": """#include "../stage.h"
int third(int x) { Stage<5> s; s.finish(x); return s.total + shared(x + 1); }
""",
    "src/unused.cc": """#include "stage.h"
int unused(int x) { Stage<7> s; s.finish(x); return 0; }
""",
    "src/main.cc": """int first(int), second(int), third(int);
volatile int sum;
extern "C" void emit(int x) { sum = sum * 31u + x; }
int main() { return (first(sum + 4) + second(5) + third(6) + sum) & 63; }
""",
}


class Project:
    """It needs no headers or libraries, so it builds for any target."""

    def __init__(self, root, compiler, target="x86_64-linux-gnu", flags=()):
        self.root, self.compiler, self.target = root, compiler, target
        self.build_dir, self.corpus = root / "build", root / "corpus"
        self.binary = self.build_dir / "app"
        self.build_dir.mkdir(parents=True)
        for name, text in SOURCES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        self.flags = [f"--target={target}", "-Oz", "-ffunction-sections", "-fno-exceptions", *flags]
        self.objects = {
            name.removeprefix("src/").replace("/", "_") + ".o": f"../{name}"
            for name in SOURCES
            if name.endswith(".cc")
        }
        entries = [
            {"directory": str(self.build_dir), "file": source, "arguments": self.compile(name)}
            for name, source in self.objects.items()
        ]
        (self.build_dir / "compile_commands.json").write_text(json.dumps(entries))

    def compile(self, name):
        driver = toolchain.driver(self.compiler.path)
        return [*driver, *self.flags, "-c", self.objects[name], "-o", name]

    def commands(self):
        linker = [toolchain.bundled_clang(), "ld.lld", "--gc-sections", "--icf=safe", "-e", "main"]
        if "apple" in self.target:
            linker = [
                need("ld64.lld-22"),
                *"-arch arm64 -platform_version macos 11 11 -dead_strip".split(),
            ]
        compiles = [[LAUNCHER, *self.compile(name)] for name in self.objects]
        return [*compiles, [*linker, *self.objects, "-o", "app"]]

    def build(self, **env):
        env = {f"COMPILER_OPT_{name.upper()}": value for name, value in env.items()}
        return "".join(run(words, cwd=self.build_dir, env=env).stderr for words in self.commands())

    def extract(self):
        tool("extract", input=self.build_dir, output_dir=self.corpus)
