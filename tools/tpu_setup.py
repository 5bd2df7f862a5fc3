"""Prints, or runs, the commands that prepare a TPU VM for `compiler-opt train --tpu`.

    python tools/tpu_setup.py --tpu_name local --tensorflow_version 2.20.0 --run
    . ~/.compiler-opt-tpu

Install compiler-opt first, since this replaces its TensorFlow. On a pod, run it on every host.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys

_LIBTPU_INDEX = "https://storage.googleapis.com/libtpu-tf-releases/index.html"
_SERVICE_FILE = "/etc/systemd/system/tpu-runtime.service"
_ENVIRONMENT_FILE = '"$HOME/.compiler-opt-tpu"'
_FIND_LIBTPU = (
    "import importlib.util, os; "
    'found = importlib.util.find_spec("libtpu").submodule_search_locations; '
    'print(os.path.join(found[0], "libtpu.so"))'
)


def _version(text: str) -> str:
    if not re.fullmatch(r"nightly|[0-9]+\.[0-9]+\.[0-9]+", text):
        raise argparse.ArgumentTypeError(
            f'{text!r} is not a full version, such as 2.20.0, or "nightly"'
        )
    return text


def _image(version: str, runtime: str) -> str:
    if version == "nightly":
        tag = "nightly" if runtime == "pjrt" else "se-nightly"
        return f"gcr.io/cloud-tpu-v2-images-dev/grpc_tpu_worker:{tag}"
    return f"gcr.io/cloud-tpu-v2-images/grpc_tpu_worker:tf-{version}-{runtime}"


def commands(name: str, version: str, runtime: str, topology: str) -> list[str]:
    keras, tensorflow = "tf-keras-nightly", "tf-nightly-tpu"
    if version != "nightly":
        keras, tensorflow = (
            f"tf-keras=={version.rpartition('.')[0]}.*",
            f"tensorflow-tpu=={version}",
        )
    variables = {
        "TPU_NAME": shlex.quote(name),
        "TF_USE_LEGACY_KERAS": "1",
        "WRAPT_DISABLE_EXTENSIONS": "true",
        "TF_XLA_FLAGS": "--tf_mlir_enable_mlir_bridge=true",
    }
    if topology == "pod":
        variables["TPU_LOAD_LIBRARY"] = "0"
    elif runtime == "pjrt":
        variables["NEXT_PLUGGABLE_DEVICE_USE_C_API"] = "true"
        variables["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = (
            f'"$(python3 -c {shlex.quote(_FIND_LIBTPU)})"'
        )
    edit = f's|TF_DOCKER_URL=[^" ]*|TF_DOCKER_URL={_image(version, runtime)}|'
    return [
        # Both distributions own the `tensorflow` package, so the TPU's goes in last.
        "python3 -m pip uninstall --yes tensorflow",
        f"python3 -m pip install --no-deps {shlex.quote(keras)}",
        f"python3 -m pip install {shlex.quote(tensorflow)} -f {_LIBTPU_INDEX}",
        "python3 -c 'import tensorflow; print(tensorflow.__version__)'",
        f"sudo sed -i {shlex.quote(edit)} {_SERVICE_FILE}",
        *(["sudo rm -f /tmp/libtpu_lockfile"] if runtime == "se" else []),
        "sudo systemctl daemon-reload",
        "sudo systemctl restart tpu-runtime",
        # Assigned apart from `export`, which would hide a failure to find libtpu.
        *(f"{key}={value}" for key, value in variables.items()),
        f"export {' '.join(variables)}",
        f"declare -p {' '.join(variables)} > {_ENVIRONMENT_FILE}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tpu_name", required=True, help='"local" on a single host')
    parser.add_argument("--tensorflow_version", type=_version, default="2.20.0", help="or nightly")
    parser.add_argument(
        "--runtime", choices=("pjrt", "se"), default="pjrt", help="se: stream executor"
    )
    parser.add_argument("--topology", choices=("single", "pod"), default="single")
    parser.add_argument(
        "--run", action="store_true", help="run the commands instead of printing them"
    )
    chosen = parser.parse_args()
    lines = commands(chosen.tpu_name, chosen.tensorflow_version, chosen.runtime, chosen.topology)
    script = "\n".join(["set -e", *lines])
    if chosen.run:
        sys.exit(subprocess.run(["bash", "-c", script], check=False).returncode)
    print(script)


if __name__ == "__main__":
    main()
