"""What all commands share: flags, help, and errors without tracebacks."""

from __future__ import annotations

import atexit
import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from absl import flags

from compiler_opt import errors
from compiler_opt.base import installing, progress, user_code
from compiler_opt.tools import config

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_PATH_FLAG = re.compile(r".*_(path|dir|files)|input|binary|baseline")


class _Duration(flags.ArgumentParser):
    def parse(self, argument: str) -> float:
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", argument.strip())
        if not match or not 0 < float(match[1]) < 1e9:
            raise ValueError("a duration reads like 90s, 10m or 2h, and is above zero")
        return float(match[1]) * _UNIT_SECONDS[match[2]]


class _Share(flags.ArgumentParser):
    def parse(self, argument: str) -> float:
        if not 0 <= float(argument) <= 1:
            raise ValueError("a share is from 0 to 1")
        return float(argument)


class _Percent(flags.ArgumentParser):
    def parse(self, argument: str) -> float:
        if not (match := re.fullmatch(r"(\d{1,6}\.?\d*|\.\d+) ?%?", argument.strip(), re.A)):
            raise ValueError("a percentage reads like 2 or 0.5, and is not negative")
        return float(match[1])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Command:
    """One command's flags. They are absl flags, kept apart from every other command's."""

    def __init__(
        self,
        name: str,
        doc: str | None,
        *,
        positionals: int = 0,
        takes_more: bool = False,
        error_status: int = 1,
    ) -> None:
        self._error_status, self._takes_more = error_status, takes_more
        self.flags = flags.FlagValues()
        self.arguments: list[str] = []
        self._name, self._doc, self._positionals = name, doc or "", positionals
        self._required: list[str] = []
        self._local_paths: list[str] = []
        self._common: dict[str, Any] = {"flag_values": self.flags, "module_name": name}

    def text(
        self,
        name: str,
        help: str,
        *,
        required: bool = False,
        repeat: bool = False,
        takes_url: bool = False,
    ) -> None:
        """A flag that is named like a path refuses a URL, unless it `takes_url`."""
        if _PATH_FLAG.fullmatch(name) and not takes_url:
            self._local_paths.append(name)
        if repeat:
            flags.DEFINE_multi_string(name, [], f"{help} May repeat.", **self._common)
        else:
            flags.DEFINE_string(name, None, help, **self._common)
        if required:
            self._required.append(name)

    def count(self, name: str, default: int | None, help: str, lowest: int = 1) -> None:
        flags.DEFINE_integer(name, default, help, lower_bound=lowest, **self._common)

    def switch(self, name: str, help: str) -> None:
        flags.DEFINE_boolean(name, False, help, **self._common)

    def share(self, name: str, help: str) -> None:
        flags.DEFINE(_Share(), name, "1", help, **self._common)

    def percent(self, name: str, help: str) -> None:
        flags.DEFINE(_Percent(), name, None, help, **self._common)

    def duration(self, name: str, help: str) -> None:
        flags.DEFINE(_Duration(), name, None, f"{help} Reads 90s, 10m or 2h.", **self._common)

    def gin(self) -> None:
        self.text("gin_files", "A gin file of settings.", repeat=True)
        self.text("gin_bindings", "One setting, as in a gin file.", repeat=True)

    def workers(self, *, cluster: bool = True) -> None:
        self.count("num_workers", _cores(), "Compiles at a time. Default: one for each core.")
        if cluster:
            self.count("seed", 0, "Seeds every random choice. Default: 0.", lowest=0)
            self.text("scheduler_address", "Compile on this Dask cluster.")

    def run(self, main: Callable[[Any], None], argv: Sequence[str] | None = None) -> NoReturn:
        """Parses the arguments, calls `main` with the flags, and exits."""
        argv = list(sys.argv[1:] if argv is None else argv)
        if not {"-h", "--help", "--helpshort", "--helpfull"}.isdisjoint(argv):
            print(self._help())
            sys.exit(0)
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        # With the defaults, collections take a third of TensorFlow's import and of the exit.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, signal.default_int_handler)
        try:
            self.invoke(main, argv)
            sys.stdout.flush()
        except BrokenPipeError:
            os._exit(128 + signal.SIGPIPE)
        except (errors.Error, subprocess.CalledProcessError) as error:
            self._fail(config.without_gin_suffix(error))
        except Exception as error:
            if explained := installing.explain(error) or user_code.explain(error):
                self._fail(str(explained))
            if not isinstance(error, OSError):
                raise
            where = f": {error.filename}" if error.filename else ""
            self._fail(f"{error.strerror or error}{where}")
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            sys.exit(128 + signal.SIGINT)
        sys.exit(0)

    def _fail(self, message: str) -> NoReturn:
        print(f"error: {message}", file=sys.stderr)
        sys.exit(self._error_status)

    def invoke(self, main: Callable[[Any], None], argv: list[str]) -> None:
        self.flags.unparse_flags()
        self._parse(argv)
        config.apply(self.flags.gin_files, self.flags.gin_bindings)
        main(self.flags)

    def _parse(self, argv: list[str]) -> None:
        advice = f"See: compiler-opt {self._name} --help"
        try:
            self.arguments = self.flags([self._name, *argv])[1:]
        except flags.Error as error:
            raise errors.Error(f"{error}\n{advice}") from None
        if (
            len(self.arguments[: self._positionals if self._takes_more else None])
            != self._positionals
        ):
            given = " ".join(self.arguments) or "none"
            raise errors.Error(
                f"expected {self._positionals or 'no'} arguments besides flags, "
                f"got: {given}\n{advice}"
            )
        for name in self.flags:
            flag = self.flags[name]
            if flag.present > 1 and not isinstance(flag, flags.MultiFlag):
                progress.say(f"warning: --{name} takes one value, so only {flag.value} is used.")
        for name in self._required:
            if not self.flags[name].value:
                raise errors.Error(f"--{name} is required.\n{advice}")
        for name in self._local_paths:
            value = self.flags[name].value
            for path in value if isinstance(value, list) else [value or ""]:
                if "://" in path:  # It would be taken for a local folder, such as "gs:".
                    raise errors.Error(
                        f"--{name} is the URL {path}, and must be a local path. Copy the files, "
                        "or mount their file system."
                    )

    def _help(self) -> str:
        lines = [self._doc.strip(), ""]
        for name in self.flags:
            text = ("Required. " if name in self._required else "") + (self.flags[name].help or "")
            text = text.partition(";\n")[0].partition("\n(")[0]
            first = f"  --{name}".ljust(29)
            lines.append(textwrap.fill(text, 100, initial_indent=first, subsequent_indent=" " * 29))
        return "\n".join(lines)
