import importlib
import pathlib
import re
import signal
import subprocess
import sys

import gin
import pytest

from compiler_opt import errors
from compiler_opt.base.settings import configured
from compiler_opt.compiling import settings
from compiler_opt.tools import config, demo_project, main, train
from tests import helpers

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def no_tensorflow(tmp_path):
    """An environment in which importing TensorFlow ends the process. Workers inherit it."""
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/tensorflow.py").write_text("import os; os._exit(9)")
    return {"PYTHONPATH": tmp_path / "blocked"}


@pytest.mark.parametrize("name", main.COMMANDS)
def test_help_is_short_has_an_example_and_needs_no_tensorflow(name, no_tensorflow):
    done = helpers.tool("main", name, "--help", env=no_tensorflow)
    assert f"$ compiler-opt {name}" in done.stdout
    assert len(done.stdout.splitlines()) <= 32


def test_collect_and_tune_never_import_tensorflow(project, tmp_path, no_tensorflow):
    for name, more in (("collect", {}), ("tune", {"snapshot_path": tmp_path / "flips"})):
        flags = {"data_path": project.corpus, "output_path": tmp_path / name, **more}
        assert "failed" not in helpers.tool(name, env=no_tensorflow, **flags).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune --output_path=p", "--data_path is required"),
        ("tune --data_path=c --output_path=p --time_budget=soon", "90s, 10m or 2h"),
        ("collect --data_path=c --output_path=p --num_workers=0", "num_workers"),
        ("collect --data_path=c --output_path=p", "is not a corpus"),
        ("collect --data_path=c --output_path=p --sampling_rate=nan", "from 0 to 1"),
        ("collect --data_pth=c", "data_path"),
        ("train --root_dir=r", "either --snapshot_path"),
        ("snapshot info nowhere", "no finished snapshot"),
        ("extract --input=nowhere --output_dir=c", "does not exist"),
        ("doctor --gin_bindings=clang_path='nowhere'", "correct clang_path"),
        ("squeeze", "there is no command"),
    ],
)
def test_a_mistake_names_its_cause(tmp_path, arguments, cause):
    assert cause in helpers.error_of("main", *arguments.split(), cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "mistake",
    [
        "Compile.deadline = 1",
        "Nothing.key = 1",
        "clang_path = /usr/bin/clang",
        "clang_path = 'x",
        "Compile.inline = (",
        "import nowhere",
    ],
)
def test_a_gin_mistake_names_its_file_and_line(tmp_path, mistake):
    (tmp_path / "inner.gin").write_text(f"include 'configs/bc.gin'\n# a comment\n{mistake}")
    (tmp_path / "outer.gin").write_text("include 'inner.gin'")
    with pytest.raises(errors.Error, match=r"inner.gin, line [34]: "):
        config.apply([str(tmp_path / "outer.gin")], [])


@pytest.mark.parametrize("value", ["'ten'", "-1"])
def test_a_wrong_value_names_its_file_and_line(tmp_path, value):
    (tmp_path / "a.gin").write_text(f"\nCompile.deadline_seconds = {value}\n")
    with pytest.raises(errors.Error, match="a.gin, line 2: Compile.deadline_seconds is"):
        config.apply([str(tmp_path / "a.gin")], [])


def test_a_gin_file_saved_on_windows_is_read(tmp_path):
    (tmp_path / "a.gin").write_text("# é\r\nCompile.memory_cap_mb = 5\r\n", "utf-8-sig")
    config.apply([str(tmp_path / "a.gin")], [])
    assert configured(settings.Compile).memory_cap_mb == 5


def test_a_runs_settings_load_again(tmp_path):
    config.apply(["configs/ppo.gin"], ["clang_path = 'mine'", "Train.hidden_units = (3,)"])
    first = train.run_settings()
    assert "Imitation.refusal_margin = 6.0" in first.as_gin, "defaults may change, so are kept"
    (tmp_path / "operative_config.gin").write_text(first.as_gin)
    gin.clear_config()
    config.apply([str(tmp_path / "operative_config.gin")], [])
    assert (train.run_settings(), config.macro("clang_path")) == (first, "mine")
    assert (first.train.agent, first.train.hidden_units) == ("ppo", (3,))


@pytest.mark.slow
def test_the_demos_program_builds_and_a_small_one_ends_smaller_with_a_report(
    tmp_path, compiler, monkeypatch, capsys
):
    demo_project.configure(str(tmp_path / "whole"), compiler)
    demo_project.build(str(tmp_path / "whole"))
    if sys.platform == "linux":
        assert "../c/file.o\n" in helpers.run([tmp_path / "whole/app"]).stdout
    # Shrinking that takes some twenty builds, and so minutes.
    small = "".join(text for name, text in helpers.SOURCES.items() if name != "src/main.cc")
    small = re.sub("#include.*", "", small) + 'extern "C" int printf(const char *, ...);'
    small += 'void emit(int x) { printf("%d ", x); }'
    small += "int main(int n, char **) { first(n), second(n), third(n); }"
    monkeypatch.setattr(demo_project, "_MAIN", small)
    monkeypatch.setattr(demo_project, "_SOURCES", {})
    monkeypatch.setattr(demo_project, "_LEARNED_SOURCES", {})
    monkeypatch.setattr(demo_project, "_EXERCISES", {"set": demo_project._EXERCISES["set"]})
    monkeypatch.chdir(tmp_path)
    helpers.invoke("demo", tune_time="4s")
    shown = capsys.readouterr().out
    assert "The linked program: " in shown
    assert helpers.read_json(tmp_path / "demo/run/training.json")["settings"]["agent"] == "credit"
    assert len(helpers.read_json(tmp_path / "demo/evaluation.json")["modules"]) == 1
    assert shown.endswith("The report is in demo/report.html\n")
    result = helpers.read_json(tmp_path / "demo/plan/result.json")
    assert result["measured"]
    assert result["policy_size"] < result["default_size"]


@pytest.mark.parametrize("name", main.COMMANDS)
def test_a_url_is_refused_where_it_would_become_a_folder(name):
    command = importlib.import_module(f"compiler_opt.tools.{name}").COMMAND
    paths = [f for f in command.flags if f.endswith(("path", "dir", "files", "input", "binary"))]
    valid = [f"--{flag}=local" for flag in command._required] + ["a", "b"][: command._positionals]
    for flag in paths:
        arguments = [*valid, f"--{flag}=ram://bucket/x"]
        if name in ("train", "export") and flag in ("root_dir", "snapshot_path"):
            command.invoke(lambda flags: None, arguments)
        else:
            with pytest.raises(errors.Error, match=f"--{flag} is the URL ram://bucket/x"):
                command.invoke(lambda flags: None, arguments)


def test_a_command_that_uses_no_group_takes_every_group():
    sources = (ROOT / "compiler_opt").rglob("*.py")
    pattern = r"@settings.group\nclass (\w+).*?\n    (\w+): [^\n]* = "
    for path in (path for path in sources if "algorithms" not in path.parts):
        if groups := re.findall(pattern, path.read_text(), re.S):
            module = ".".join(path.relative_to(ROOT / "compiler_opt").with_suffix("").parts)
            assert module in config.SETTINGS_MODULES, groups
    done = helpers.tool("snapshot", "info", "none", ok=False, gin=["Guards.enabled=False"])
    assert "no finished snapshot" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_build_and_leaves_no_temporary_file(tmp_path, number):
    (scratch := tmp_path / "scratch").mkdir()
    flags = {"build_command": "touch waiting; sleep 76", "binary": "app", "output_path": "plan"}
    words = ["env", "--default-signal", f"TMPDIR={scratch}", *helpers.command("shrink", **flags)]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as running:
        helpers.wait_for((tmp_path / "waiting").exists)
        running.send_signal(number)
        assert running.communicate()[1].endswith("interrupted\n")
    assert not list(scratch.iterdir())
