"""Finds the link that made each binary, and proves it by linking again."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.builds.build_run import BuildRun
from compiler_opt.builds.extract import link_files, program_image
from compiler_opt.builds.extract.inventory import Candidate
from compiler_opt.builds.extract.link_modules import ModuleFinder
from compiler_opt.builds.extract.program_image import ProgramImage
from compiler_opt.builds.link_watch import SeenLink
from compiler_opt.data import links
from compiler_opt.llvm import driver, process

BUILD_AFRESH = (
    "make the command build everything, as `make -B` and `cmake --build build --clean-first` do, "
    "with no cache."
)
_NAMES_SHOWN = 5
_NO_LIMITS = process.Limits(None, None)  # The build has just run the same link to its end.
_ASKS_FOR_LTO = re.compile(r"--?plugin(-opt.*)?|-lto_library", re.S)


class _Relinked(NamedTuple):
    link: links.StoredLink | None  # None if it does no LTO.
    image: ProgramImage | None
    hidden: list[str]  # The inputs that the build should have compiled, and did not.


def record(
    run: BuildRun, binaries: Sequence[str], modules: Sequence[Candidate], staging: str
) -> tuple[list[links.StoredLink], list[str]]:
    """The LTO link of each binary that has one, with its directory in `staging`, and warnings."""
    recorder = _Recorder(run, modules, staging)
    for binary in dict.fromkeys(binaries):
        try:
            recorder.add(binary)
        except errors.Error as error:
            recorder.warnings.append(f"the link of {binary} is not recorded: {error}")
    if recorder.has_lto and not recorder.links and not recorder.warnings:
        recorder.warnings.append(
            "the build uses -flto, and tune needs the link that does it. Give that link's output "
            "as --binary."
        )
    return recorder.links, recorder.warnings


class _Recorder:
    def __init__(self, run: BuildRun, modules: Sequence[Candidate], staging: str) -> None:
        self._run, self._staging = run, staging
        self._finder = ModuleFinder(modules, run)
        self.has_lto = any(step.lto for step in run.compiles)
        self.links: list[links.StoredLink] = []
        self.warnings: list[str] = []

    def add(self, binary: str) -> None:
        real = os.path.realpath(binary)
        newest_first = self._run.links[::-1]
        own = next((s for s in newest_first if os.path.realpath(s.output) == real), None)
        if own is None and binary in self._run.untouched:
            raise errors.CorpusError(
                f"the build left it as it was. If it is up to date, {BUILD_AFRESH}"
            )
        relinked = self._relink(own, binary) if own else None
        if relinked.link is None if relinked else not self.has_lto:
            self._report_hidden(binary, relinked.hidden if relinked else self._not_made(binary))
            return
        image = program_image.read(binary)
        if not (relinked and relinked.image == image):
            # The build may have copied, moved or stripped another link's output.
            others = [s for s in newest_first if s is not own and _may_be(s.output, image)]
            relinked = self._same_among(others, binary, image) or self._near(
                relinked, binary, image
            )
        if relinked is None:
            self._explain_unseen(binary)
            return
        self._report_hidden(binary, relinked.hidden)
        self.links += [relinked.link] if relinked.link else []

    def _same_among(
        self, seen: list[SeenLink], binary: str, image: ProgramImage
    ) -> _Relinked | None:
        for link in seen:
            try:
                relinked = self._relink(link, binary)
                made = relinked.image or program_image.read(link.output)
            except (errors.Error, FileNotFoundError):
                continue
            if made == image:
                return relinked
        return None

    def _near(
        self, relinked: _Relinked | None, binary: str, image: ProgramImage
    ) -> _Relinked | None:
        """Accepts the link that wrote the binary's path, unless its code has another size."""
        if relinked is None or relinked.image is None:
            return None
        size, built = relinked.image.text_size, image.text_size
        mismatch = (
            f"size mismatch: linking it again gives {size:,} bytes of text, and it has {built:,}"
        )
        if relinked.image.code_size != image.code_size:
            raise errors.CorpusError(
                f"{mismatch}. If the build replaces or changes it after the link, give the "
                "linker's own output as --binary."
            )
        if size != built:
            self.warnings.append(f"{binary} has a {mismatch}. The difference is not in its code.")
        return relinked

    def _relink(self, seen: SeenLink, binary: str) -> _Relinked:
        inputs = self._finder.for_link(seen)
        directory = tempfile.mkdtemp(dir=self._staging)
        unpacked = link_files.UnpackedLink(seen, directory, inputs.module_of)
        if not (inputs.has_bitcode or ("--fat-lto-objects",) in unpacked.options):
            shutil.rmtree(directory)
            return _Relinked(None, None, inputs.hidden)
        place = os.path.join(self._staging, links.DIRECTORY_PREFIX)
        place += links.content_digest(directory)[:32]
        shutil.rmtree(place, ignore_errors=True)
        os.rename(directory, place)
        os.chmod(place, os.stat(os.path.join(place, link_files.ROOT)).st_mode)
        options = tuple(unpacked.options)
        with tempfile.TemporaryDirectory(dir=self._staging) as scratch:
            output, lto_objects = os.path.join(scratch, "program"), os.path.join(scratch, "lto")
            link = links.StoredLink(binary, place, seen.linker, "full", {}, options)
            command = [*link.command(), "-o", output, f"--lto-obj-path={lto_objects}"]
            try:
                process.run(command, _NO_LIMITS, cwd=place)
            except process.ToolError as error:
                raise errors.CorpusError(
                    f"it fails away from the build: {driver.explain(error)}"
                ) from None
            image, count = program_image.read(output), len(os.listdir(scratch)) - 1
        if not count:
            return _Relinked(None, image, inputs.hidden)
        lto = self._finder.commonest_lto(unpacked.modules)
        # lld keeps an object for each partition of full LTO, and one for each ThinLTO backend.
        lto = lto or ("thin" if count > _partitions(options) else "full")
        modules = self._finder.replaceable(unpacked.modules, lto)
        link = links.StoredLink(os.path.realpath(binary), place, seen.linker, lto, modules, options)
        return _Relinked(link, image, inputs.hidden)

    def _driver_links(self, binary: str) -> list[driver.Job]:
        names = {os.path.basename(path) for path in (binary, os.path.realpath(binary))}
        return [
            job
            for job in self._run.driver_jobs
            if os.path.basename(job.output or "") in names and job.arguments[0][:4] != "-cc1"
        ]

    def _not_made(self, binary: str) -> list[str]:
        """For another linker's link: the objects that it names and that clang did not write."""
        made = {os.path.basename(job.output or "") for job in self._run.driver_jobs}
        made |= {os.path.basename(step.output) for step in self._run.compiles}
        words = (word for job in self._driver_links(binary)[-1:] for word in job.arguments)
        named = (word for word in words if word.endswith(".o") and word[0] not in "/-")
        return [word for word in named if os.path.basename(word) not in made]

    def _explain_unseen(self, binary: str) -> None:
        jobs = self._driver_links(binary)
        if jobs and not any(map(_ASKS_FOR_LTO.fullmatch, jobs[-1].arguments)):
            self._report_hidden(binary, self._not_made(binary))
            return
        if jobs and "lld" not in os.path.basename(os.path.realpath(jobs[-1].executable)):
            raise errors.CorpusError(
                f"its linker, {jobs[-1].executable}, is not lld, which tuning an -flto build "
                "needs. Link with -fuse-ld=lld."
            )
        raise errors.CorpusError(
            "no lld was seen to link it, and tuning an -flto build needs that. Link with "
            "-fuse-ld=lld or ld.lld, without --reproduce, and give the linker's output as --binary."
        )

    def _report_hidden(self, binary: str, hidden: list[str]) -> None:
        if hidden := list(dict.fromkeys(hidden)):
            more = f" and {len(hidden) - _NAMES_SHOWN} more" * (len(hidden) > _NAMES_SHOWN)
            self.warnings.append(
                f"{binary} is linked from objects that this build did not compile, which are not "
                f"in the corpus: {', '.join(hidden[:_NAMES_SHOWN])}{more}. Unless they are "
                f"prebuilt, they were up to date or came from a cache: {BUILD_AFRESH}"
            )


def _may_be(path: str, image: ProgramImage) -> bool:
    try:
        return program_image.read(path) == image
    except errors.ObjectError:
        return False
    except OSError:
        return True  # It may have been moved.


def _partitions(options: Sequence[tuple[str, ...]]) -> int:
    matches = (re.fullmatch(r"--?lto-partitions=(\d+)", option[0]) for option in options)
    return [1, *(int(match[1]) for match in matches if match)][-1]
