"""Call sites, arrays, Parquet, appending and merging."""

import json
import re
import sys

import numpy as np
import pandas
import pytest

from compiler_opt import errors
from compiler_opt.data import snapshot, trace
from compiler_opt.data.snapshot import manifest, options, tables, writer
from compiler_opt.testing import fakes
from tests import helpers

INLINE = ["Compile.inline=True"]
MODULES = {"a": ("ok", [(20, 1), (0, 3), (70, 3)]), "b": ("ok", [(5, 1)]), "idle": ("ok", [])}
WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None\n"
SOURCE = """int out(int);
static int twice(int x) { return out(x) + out(x + 1); }
inline int small(int x) { return x + 1; }
int first(int x) { return twice(small(x)); }
int second(int x) {
  return small(twice(x)) + small(x); }
"""


def write(path, values, **chosen):
    with writer.Writer(str(path), str(path), options.Snapshot(**chosen)) as run:
        for value in values:
            run.add(value)
        run.commit({})
    return path


def test_the_manuals_example_finds_the_callees_without_tensorflow(tmp_path):
    (tmp_path / "it's a.cc").write_text(SOURCE)
    words = [helpers.need("clang-22"), "-Oz", "-c", "it's a.cc", "-o", "a.o"]
    helpers.run(words, cwd=tmp_path)
    entry = {"directory": str(tmp_path), "file": "it's a.cc", "arguments": words}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    printed = helpers.tool("extract", "--locations", input=".", output_dir="corpus", cwd=tmp_path)
    assert "1 compile to the size of the build's own object" in printed.stdout
    paths = {"data_path": tmp_path / "corpus", "output_path": tmp_path / "snapshot"}
    helpers.invoke("collect", gin=[*INLINE, "Collect.call_sites=True"], **paths)
    example = re.search(r"```python\n(import pandas.*?)```", manual(), re.S)[1]
    export = "from compiler_opt.tools import main\ntry: main.main()\nexcept SystemExit: pass\n"
    script = [sys.executable, "-c", WITHOUT_TENSORFLOW + export + example]
    words = ["snapshot", "export", "snapshot", "--output_path=traces.parquet"]
    assert re.search(r"_Z5smalli +3 +3", helpers.run([*script, *words], cwd=tmp_path).stdout)
    table = pandas.read_parquet(tmp_path / "traces.parquet")
    sites = set(zip(table.caller, table.callee, table.location, strict=True))
    assert {("_Z5firsti", "_ZL5twicei", "it's a.cc:4:27")} < sites
    assert {("_Z6secondi", "_Z5smalli", f"it's a.cc:6:{column}") for column in (10, 28)} < sites
    (parsed,) = helpers.examples(tmp_path / "snapshot").values()
    kinds = {
        steps.feature[0].WhichOneof("kind") for steps in parsed.feature_lists.feature_list.values()
    }
    assert kinds == {"int64_list", "float_list"}  # All that MLGO's readers take.
    assert list(table.cost_estimate) == helpers.column(parsed, "cost_estimate")


def manual():
    return (helpers.ROOT / "docs/snapshots.md").read_text()


@pytest.mark.parametrize("compression", ["SNAPPY", "GZIP", ""])
def test_arrays_and_parquet_hold_what_was_written(tmp_path, compression, monkeypatch):
    first = {"x": np.array([-1, 2**62]), "wide": np.arange(6.0).reshape(2, 3)}
    second = {"x": np.array([7]), "callee": np.array(["f"], object)}
    contexts = trace.context("a\udcff", 9, 8), trace.context("b", 0.5, 1)
    path = write(
        tmp_path / "s", map(trace.encode, (first, second), contexts), compression=compression
    )
    one, two = snapshot.arrays(path)
    assert {name: values.tolist() for name, values in one.items()} == {
        "module_name": "a\\xff",
        "default_size": 9,
        "policy_size": 8,
        "x": [-1, 2**62],
        "wide": [[0, 1, 2], [3, 4, 5]],
    }
    assert two["callee"].tolist() == ["f"] and two["default_cost"] == 0.5
    monkeypatch.setattr(tables, "_BYTES_IN_A_ROW_GROUP", 1)
    assert tables.write_parquet(snapshot.opened(path), str(tmp_path / "t.parquet")) == 3
    table = pandas.read_parquet(tmp_path / "t.parquet")
    assert table[["trace", "step", "x"]].values.tolist() == [[0, 0, -1], [0, 1, 2**62], [1, 0, 7]]
    assert list(table.wide[1]) == [3, 4, 5] and table.wide[2] is None and table.callee[2] == "f"


def test_what_is_no_trace_is_named(tmp_path):
    path = write(tmp_path / "s", [trace.encode({"x": np.ones(1)}, {}), b"\xff"])
    with pytest.raises(errors.SnapshotError, match="record 1 of .* not a tf.train.SequenceExample"):
        helpers.invoke("snapshot", "export", path, output_path=tmp_path / "t.parquet")
    assert not (tmp_path / "t.parquet").exists()


@pytest.fixture
def collect(tmp_path, fake_clang, monkeypatch):
    data = fakes.write_corpus(tmp_path / "corpus", fake_clang, MODULES)
    policy = helpers.threshold_policy(tmp_path / "policy", 1000)

    def run(name, *words, gin=(), data=data):
        monkeypatch.setenv("COMPILER_OPT_CACHE", str(tmp_path / "cache" / name / str(len(words))))
        flags = {"data_path": data, "output_path": tmp_path / name, "policy_path": policy}
        helpers.invoke("collect", *words, gin=[*INLINE, *gin], **flags)
        return [each for each in snapshot.arrays(tmp_path / name) if each["module_name"] == "a"]

    return run


def expected_rewards(trace, count):
    default, size = int(trace["default_size"]), int(trace["policy_size"])
    assert default != size
    return pytest.approx([1 - size / (size + (default - size) * 0.8**n) for n in range(count)])


def test_appending_and_merging_carry_the_averages_on(tmp_path, collect):
    collect("s"), collect("s", "--append")
    found = collect("s", "--append")
    assert [each["reward"][0] for each in found] == expected_rewards(found[0], 3)
    collect("other", "--append", gin=["Snapshot.compression='GZIP'"])
    helpers.invoke(
        "snapshot", "merge", tmp_path / "other", tmp_path / "s", output_path=tmp_path / "m"
    )
    stored = [helpers.stored_tensors(tmp_path / name) for name in ("other", "s", "m")]
    assert stored[0] + stored[1] == stored[2]
    merged = collect("m", "--append")
    assert [each["reward"][0] for each in merged[1:]] == expected_rewards(found[0], 4)
    with pytest.raises(errors.SnapshotError, match="left as it is"):
        collect("m")


def test_a_changed_module_starts_its_average_afresh(tmp_path, collect, fake_clang):
    collect("s")
    changed = fakes.write_corpus(tmp_path / "new", fake_clang, {"a": ("ok", [(90, 3), (80, 3)])})
    _, new = collect("s", "--append", data=changed)
    assert [new["reward"][0]] == expected_rewards(new, 1)


@pytest.mark.parametrize("blocks", [1, 3, 4])
def test_an_append_that_is_cut_off_loses_nothing_and_resumes(tmp_path, collect, blocks):
    collect("s")
    before, real, calls = helpers.stored_tensors(tmp_path / "s"), writer.Writer._append, []

    def dying(*arguments):
        calls.append(real(*arguments))
        if len(calls) == blocks:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.Writer, "_append", dying)
        collect("s", "--append")
    assert helpers.stored_tensors(tmp_path / "s") == before
    found, after = collect("s", "--append"), helpers.stored_tensors(tmp_path / "s")
    assert after[:2] == before and len(after) == 4
    assert [each["reward"][0] for each in found] == expected_rewards(found[0], 2)
    assert len(list(manifest.load(str(tmp_path / "s")).notes())) == 6


def test_a_merge_warns_of_traces_that_it_already_has(tmp_path, capsys):
    a, b = (write(tmp_path / name, [name.encode()]) for name in "ab")
    helpers.invoke("snapshot", "merge", a, b, output_path=tmp_path / "both")
    assert "warning" not in capsys.readouterr().err
    helpers.invoke("snapshot", "merge", tmp_path / "both", b, output_path=tmp_path / "more")
    assert f"warning: {b} has traces that" in capsys.readouterr().err


def test_a_merge_keeps_other_data_and_may_grow_an_input(tmp_path, collect):
    a, b, c = (write(tmp_path / name, [name.encode()]) for name in "abc")
    collect("traces")
    for words, output, message in [
        ([a, b], c, "left as it is"),
        ([a, a], tmp_path / "new", "named twice"),
        ([a], tmp_path / "new", "two or more"),
        ([a, tmp_path / "traces"], tmp_path / "new", "differ in their made by"),
    ]:
        with pytest.raises(errors.Error, match=message):
            helpers.invoke("snapshot", "merge", *words, output_path=output)
    helpers.invoke("snapshot", "merge", a, b, c, output_path=a)
    assert helpers.stored_tensors(a) == helpers.as_tensors([b"a", b"b", b"c"])
