"""`shrink` under a limit on speed, against -O2 -flto and against clang's own PGO."""

from __future__ import annotations

import json
import pathlib
import resource
import shlex
import shutil
import statistics
from typing import Any

from tools.benchmark import bench, best_builds, firmware, projects, shrinking
from tools.benchmark.sqlite import Sqlite

_WORKLOADS = pathlib.Path(__file__).with_name("workloads")
_FAST, _KINDS, _PAIRS = "-O2 -flto", ("given", "other"), 31
_COUNT = (
    "valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null {} 2>&1 >/dev/null"
    " | sed -n 's/.*I *refs: */cost: /p'"
)
# Chosen by reading the libraries: their arithmetic, their ciphers' blocks, and the allocator.
_FIRMWARE_HOT = (
    "^(mbedtls_)?mpi_(mul|add|sub|shift|copy|grow|cmp|lset|bitlen|free|init|zeroize)|^ecp_mod"
    "|buffer_alloc|^mbedtls_(calloc|free|clz|platform_zeroize)$|aes|gcm|cipher|sha256|^LZ4_"
)
_LAST_PART = "decryption"


def _document(kind: str) -> str:
    """YAML in blocks, or in flow style with quotes and anchors."""
    if kind == "given":
        row = "- name: item {0}\n  size: {1}\n  tags:\n    - red\n    - t{1}\n  note: |\n   {0}\n"
    else:
        row = "k{0}: &a{0} {{id: {1}, text: \"n\\t{0}\", list: [2.5, 'x', [{1}]]}}\nr{0}: *a{0}\n"
    return "".join(row.format(at, at * 7919 % 1009) for at in range(400))


def _workload(checkout: projects.Checkout, build: pathlib.Path, kind: str) -> str:
    """As a shell command."""
    if checkout.name == "yaml-cpp":
        (path := checkout.root / f"{kind}.yaml").write_text(_document(kind))
    else:
        path = _WORKLOADS / f"{kind}.{'lua' if checkout.name == 'lua5.4' else 'sql'}"
    return f"{shlex.quote(str(checkout.programs(build)[0]))} <{shlex.quote(str(path))}"


def _shell(command: str) -> str:
    return projects.run(["sh", "-c", command])


def _instructions(checkout: projects.Checkout, build: pathlib.Path, kind: str) -> int:
    if isinstance(checkout, firmware.Firmware):
        parts = checkout.workloads(build)
        return sum(n for name, n in parts.items() if (name == _LAST_PART) == (kind == "other"))
    printed = _shell(_COUNT.format(_workload(checkout, build, kind)))
    return int(printed.split()[1].replace(",", ""))


def _cpu_seconds(command: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _shell(f"{command}; {command}; {command}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _against(checkout: projects.Checkout, old: pathlib.Path, new: pathlib.Path) -> dict[str, Any]:
    sizes = [checkout.flashed_size(build) for build in (old, new)]
    row: dict[str, Any] = {"bytes": sizes, "linked %": bench.percent(*sizes)}
    for kind in _KINDS:
        before, after = (_instructions(checkout, build, kind) for build in (old, new))
        row[f"instructions, {kind}"] = round(after / before, 4)
    if not isinstance(checkout, firmware.Firmware):
        first, second = (_workload(checkout, build, "given") for build in (old, new))
        times = [_cpu_seconds(second) / _cpu_seconds(first) for _ in range(_PAIRS)]
        row["CPU time"] = [round(each(times), 3) for each in (statistics.median, min, max)]
    return row


def _with_pgo(checkout: projects.Checkout) -> pathlib.Path:
    """Trained on the given workload."""
    build, raw = checkout.root / "pgo", checkout.root / "profile"
    shutil.rmtree(raw, ignore_errors=True)
    for flags in (f"-fno-lto -fprofile-generate={raw}", f"-fprofile-use={raw}/merged"):
        checkout.variant(flags).configure(build)
        checkout.build(build)
        if not raw.exists():
            _shell(_workload(checkout, build, "given"))
            merge = [f"llvm-profdata-{projects.RELEASE}", "merge", "-o", raw / "merged"]
            projects.run([*merge, *raw.glob("*.profraw")])
    return build


def _commands(checkout: projects.Checkout, build: pathlib.Path) -> list[str]:
    if isinstance(checkout, firmware.Firmware):
        total = f'/^instructions/ && $2 != "{_LAST_PART}" {{n += $3}} END {{print "cost:", n}}'
        test = checkout.test_command(build)
        cost, more = f"{test} | awk {shlex.quote(total)}", [f"--hot={_FIRMWARE_HOT}"]
    else:
        given, expected = _workload(checkout, build, "given"), checkout.root / "expected"
        expected.write_text(_shell(given))
        test = f"{given} | cmp - {shlex.quote(str(expected))}"
        cost, more = _COUNT.format(given), []
    return [f"--test_command={test}", f"--benchmark_command={cost}", *more]


def speed(on: bench.Bench) -> dict[str, Any]:
    """`shrink --benchmark_command` with the default limit on builds with -O2 -flto, for --minutes:
    unless given, 10 for SQLite and 5 for the others. Its cost is the given workload's instructions,
    by Valgrind or QEMU. The plan's build then runs another workload too. CPU time is the median and
    range of 31 pairs. PGO is clang's, on the given workload. --only can also name yaml-cpp, and the
    firmware, whose other workload is its decryption and whose hot functions --hot names."""

    def measure(checkout: projects.Checkout) -> dict[str, Any]:
        checkout.fetch()
        checkout.configure(build := checkout.baseline)
        checkout.build(build)
        shutil.rmtree(shipped := checkout.root / "shipped", ignore_errors=True)
        shutil.copytree(build, shipped)
        shutil.rmtree(plan := checkout.root / "plan", ignore_errors=True)
        flags = [f"--build_command={checkout.build_command(build)}", *_commands(checkout, build)]
        flags += [f"--binary={checkout.programs(build)[0]}", f"--output_path={plan}"]
        minutes = on.minutes or (10 if checkout.name == "sqlite3" else 5)
        command = projects.tool("shrink", *flags, "--allow=lto", f"--time_budget={minutes}m")
        seconds = bench.timed(lambda: shrinking.logged(command, checkout.root / "summary"))
        if checkout.behaviour(build) != checkout.behaviour(shipped):
            raise SystemExit(f"{checkout.name} does not behave as it did.")
        result = json.loads((plan / "result.json").read_text())
        row = _against(checkout, shipped, build) | {"minutes": round(seconds / 60, 1)}
        row |= {"hot": len(result["hot"]), "verdict": result["speed"]["plan"]["verdict"]}
        if not isinstance(checkout, firmware.Firmware):
            row["PGO"] = _against(checkout, shipped, _with_pgo(checkout))
        return row

    found = [*best_builds.programs(on, has_lto=True), *on.chosen([Sqlite(on.work)])]
    names = on.named(("lua5.4", "sqlite3"), on_request=("yaml-cpp", "firmware"))
    return {each.name: measure(each.variant(_FAST)) for each in found if each.name in names}
