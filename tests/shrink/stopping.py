"""Runs a command, and stops a fork of it before each write to its plan, in each of two ways.

usage: stopping.py PLAN STATES COMMAND FLAGS...

What each fork leaves is copied to STATES. The plan is then put back, and the command goes on.
"""

import errno
import itertools
import os
import shutil
import signal
import sys

from compiler_opt.tools import main

PLAN, STATES = sys.argv.pop(1), sys.argv.pop(1)
numbers, mode = itertools.count(), "watching"


def stop_a_fork(how):
    """Returns whether this is the fork."""
    global mode
    shutil.copytree(PLAN, backup := f"{STATES}/backup")
    if not (child := os.fork()):
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        mode, shutil.rmtree = "full", lambda *_, **__: None  # The scratch is still in use.
        os.dup2(os.open(f"{STATES}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
        return True
    os.waitpid(child, 0)
    os.rename(PLAN, f"{STATES}/{next(numbers):03}-{how}")
    os.rename(backup, PLAN)
    return False


def hook(event, arguments):
    global mode
    makes = event == "os.mkdir" or event == "open" and arguments[2] & os.O_CREAT
    if mode == "busy" or not (makes or event in ("os.rename", "os.remove")):
        return
    path = arguments[0]
    if not isinstance(path, str) or not os.path.abspath(path).startswith(f"{PLAN}/"):
        return
    if event == "os.mkdir" and os.path.isdir(path):
        return
    if mode == "watching":
        mode = "busy"
        if not stop_a_fork("kill") and not (makes and stop_a_fork("full")):
            mode = "watching"
    if mode == "full" and makes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


sys.addaudithook(hook)
try:
    main.main()
finally:
    if mode == "full":
        os._exit(0)
