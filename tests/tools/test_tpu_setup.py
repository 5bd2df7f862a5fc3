import os
import pathlib
import shlex
import sys

import pytest

from compiler_opt.testing import fakes
from tests import helpers

SCRIPT = pathlib.Path(__file__).parents[2] / "tools/tpu_setup.py"
NAME = "my tpu'; touch hacked; $(touch hacked)"


@pytest.fixture
def set_up(tmp_path):
    """Runs the script with stand-ins. Returns the commands that ran and the variables left."""
    (tmp_path / "libtpu").mkdir()
    for name in ("tensorflow_tpu", "tf_nightly_tpu"):
        (installed := tmp_path / f"{name}-1.dist-info").mkdir()
        (installed / "METADATA").write_text("Requires-Dist: numpy\nRequires-Dist: libtpu~=0.0.14\n")
    log = f'echo "${{0##*/}} $*" >>{tmp_path}/log'
    real = shlex.quote(sys.executable)
    # As in the project's own environment, there is no pip at first.
    fakes.script(
        tmp_path / "python3",
        f"""case "$2" in
          *libtpu*) exec {real} "$@";;
          ensurepip) touch has-pip;;
          pip) [ -e has-pip ] || exit 1;;
        esac
        {log}
        case "$*" in *==9.9.9*) exit 1;; esac""",
    )
    fakes.script(tmp_path / "sudo", log)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": tmp_path}

    def run(version, runtime, topology, name=NAME, ok=True):
        flags = [
            f"--tensorflow_version={version}",
            f"--runtime={runtime}",
            f"--topology={topology}",
            f"--python={tmp_path / 'python3'}",
        ]
        command = [sys.executable, SCRIPT, f"--tpu_name={name}", *flags, "--run"]
        helpers.run(command, cwd=tmp_path, env=env, ok=ok)
        if not ok:
            return (tmp_path / "log").read_text(), {}
        shown = helpers.run(
            ["env", "-i", "bash", "-c", ". ./.compiler-opt-tpu; /usr/bin/env"], cwd=tmp_path
        )
        assert not (tmp_path / "hacked").exists()
        variables = dict(line.split("=", 1) for line in shown.stdout.splitlines())
        return (tmp_path / "log").read_text(), variables

    return run


@pytest.mark.parametrize(
    ("version", "runtime", "tag", "packages"),
    [
        ("2.20.0", "pjrt", "tf-2.20.0-pjrt", ("tf-keras==2.20.*", "tensorflow-tpu==2.20.0")),
        ("2.19.1", "se", "tf-2.19.1-se", ("tf-keras==2.19.*", "tensorflow-tpu==2.19.1")),
        (
            "2.21.0rc0",
            "pjrt",
            "tf-2.21.0rc0-pjrt",
            ("tf-keras==2.21.*", "tensorflow-tpu==2.21.0rc0"),
        ),
        ("nightly", "pjrt", "nightly", ("tf-keras-nightly", "tf-nightly-tpu")),
        ("nightly", "se", "se-nightly", ("tf-keras-nightly", "tf-nightly-tpu")),
    ],
)
def test_packages_image_and_restart_come_in_order(set_up, version, runtime, tag, packages):
    log, _ = set_up(version, runtime, "pod")
    lock = ["rm -f /tmp/libtpu_lockfile"] if runtime == "se" else []
    steps = [
        "ensurepip",
        "uninstall --yes tensorflow ",
        f"install --no-deps {packages[0]}",
        f"pip install {packages[1]} cloud-tpu-client",
        "libtpu==0.0.14",
        "__version__",
        *lock,
        f"=gcr.io/cloud-tpu-v2-images/grpc_tpu_worker:{tag}|",
        "restart tpu-runtime",
    ]
    assert sorted(steps, key=log.index) == steps
    assert ("lockfile" in log) == bool(lock)


def test_a_single_host_needs_no_service_and_no_client(set_up):
    log, _ = set_up("2.20.0", "pjrt", "single", name="local")
    assert "pip install tensorflow-tpu==2.20.0" in log
    assert "sudo" not in log and "cloud-tpu-client" not in log


def test_a_version_that_does_not_exist_removes_nothing(set_up):
    log, _ = set_up("9.9.9", "pjrt", "pod", ok=False)
    assert "tensorflow-tpu==9.9.9" in log and "uninstall" not in log


def test_the_packages_go_to_the_python_that_runs_the_script():
    printed = helpers.run([sys.executable, SCRIPT, "--tpu_name=local"]).stdout
    assert f"\n{shlex.quote(sys.executable)} -m pip install tensorflow-tpu" in printed


@pytest.mark.parametrize("runtime", ["pjrt", "se"])
@pytest.mark.parametrize("topology", ["single", "pod"])
def test_variables_follow_the_runtime_and_topology(set_up, tmp_path, runtime, topology):
    _, variables = set_up("2.20.0", runtime, topology)
    expected = {
        "TPU_NAME": NAME,
        "TF_USE_LEGACY_KERAS": "1",
        "WRAPT_DISABLE_EXTENSIONS": "true",
        "TF_XLA_FLAGS": "--tf_mlir_enable_mlir_bridge=true",
    }
    if topology == "pod":
        expected["TPU_LOAD_LIBRARY"] = "0"
    elif runtime == "pjrt":
        expected["NEXT_PLUGGABLE_DEVICE_USE_C_API"] = "true"
        expected["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = str(tmp_path / "libtpu/libtpu.so")
    assert {k: v for k, v in variables.items() if k not in ("PWD", "SHLVL", "_")} == expected


def test_a_partial_version_is_an_error():
    done = helpers.run(
        [sys.executable, SCRIPT, "--tpu_name=a", "--tensorflow_version=2.20"], ok=False
    )
    assert "not a full version" in done.stderr
