"""How to get the training stack, which a plain install leaves out."""

from __future__ import annotations

import shlex
import sys

from compiler_opt import errors

_MODULES = ("tensorflow", "tf_agents", "tf_keras", "tensorflow_probability", "ai_edge_litert")
# The extra `train`, and what tf-agents imports. Its own pins have no wheels from Python 3.12 on.
PACKAGES = """tensorflow==2.20.0 tf-keras==2.20.1 ai-edge-litert>=1.2 numpy<2.4 setuptools<81
    tensorflow-probability==0.23.0 gym==0.23.0 cloudpickle pillow""".split()
WITHOUT_DEPENDENCIES = "tf-agents==0.19.0"


def explain(error: BaseException) -> errors.Error | None:
    """An error with the commands that mend it, if a part of that stack could not be imported."""
    name = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if name not in _MODULES:
        return None
    pip = [sys.executable, "-m", "pip", "install"]
    commands = [*pip, *PACKAGES], [*pip, "--no-deps", WITHOUT_DEPENDENCIES]
    return errors.Error(
        f"this needs {name}, which is part of the training stack (about 2 GB). Install it with:\n"
        + " && ".join(map(shlex.join, commands))
    )
