"""Stores in a corpus the LTO link that made each binary, and proves it by linking again."""

from __future__ import annotations

import collections
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds import build_run, link_inputs, link_record
from compiler_opt.builds.extract import findings, link_directory
from compiler_opt.builds.extract.inventory import Candidate
from compiler_opt.builds.link_record import LinkRecord
from compiler_opt.data import links
from compiler_opt.llvm import driver, objects, process
from compiler_opt.llvm.objects import archive

_NO_LIMITS = process.Limits(None, None)  # The build has just run the same link to its end.
_ASKS_FOR_LTO = re.compile(r"--?plugin(-opt.*)?|-lto_library", re.S)
# With these the front end writes other bitcode for LTO than it wrote for the corpus.
_CHANGES_BITCODE = re.compile(
    r"-f(whole-program-vtables|virtual-function-elimination|unified-lto|sanitize=.*cfi)"
)


def store(
    run: build_run.BuildRun, binaries: Sequence[str], modules: Sequence[Candidate], staging: str
) -> tuple[list[links.StoredLink], list[str]]:
    """The LTO link of each binary that has one, with its directory in `staging`, and warnings."""
    stored = _Store(run, modules, staging)
    for binary in dict.fromkeys(binaries):
        try:
            stored.add(binary)
        except errors.Error as error:
            stored.warnings.append(f"the link of {binary} is not recorded: {error}")
    if stored.has_lto and not stored.links and not stored.warnings:
        stored.warnings.append(
            "the build uses -flto, and tune needs the link that does it. Give that link's output "
            "as --binary."
        )
    return stored.links, stored.warnings


class _Store:
    def __init__(self, run: build_run.BuildRun, modules: Sequence[Candidate], staging: str) -> None:
        self._run, self._staging = run, staging
        self._origins = link_inputs.Origins(run.compiles)
        self._names = {(m.source, path): m.name for m in modules for path in m.objects}
        self.has_lto = any(step.lto for step in run.compiles)
        self.links: list[links.StoredLink] = []
        self.warnings: list[str] = []

    def add(self, binary: str) -> None:
        if (link := self._link_of(binary)) is None:
            self._explain_unseen(binary)
            return
        if link.lto_objects:
            if not os.path.exists(link.file(link_record.PACK)):
                raise _needs_lld(link.linker)
            stored = self._store(link, binary)
            self._check_size(stored, binary)
            self.links.append(stored)
        self._report_hidden(binary, self._hidden(link))

    def _link_of(self, binary: str) -> LinkRecord | None:
        newest_first = self._run.links[::-1]
        own = [link for link in newest_first if link.output == os.path.realpath(binary)][:1]
        if not own and binary in self._run.untouched:
            raise errors.CorpusError(
                f"the build left it as it was. If it is up to date, {build_run.BUILD_AFRESH}"
            )
        if own[0].lto_objects if own else self.has_lto:
            # The build may have copied, moved or stripped another link's output.
            built = _contents(binary)
            for link in (*own, *newest_first):
                if objects.is_elf(output := link.file("binary")) and _contents(output) == built:
                    return link
        return next(iter(own), None)

    def _store(self, link: LinkRecord, binary: str) -> links.StoredLink:
        steps: dict[str, build_run.Compile] = {}  # By module.

        def module_of(path: str, member: archive.Member) -> str | None:
            step = self._origins.compile_of(path, member, link.is_fresh(path))
            if step and step.lto and (name := self._names.get((step.source, step.output))):
                steps[name] = step
                return name
            return None

        directory = tempfile.mkdtemp(dir=self._staging)
        unpacked = link_directory.LinkDirectory(link, directory, module_of)
        place = os.path.join(self._staging, links.DIRECTORY_PREFIX)
        place += links.content_digest(directory)[:32]
        shutil.rmtree(place, ignore_errors=True)
        os.rename(directory, place)
        os.chmod(place, os.stat(os.path.join(place, link_directory.ROOT)).st_mode)
        kinds = collections.Counter(str(step.lto) for step in steps.values())
        lto = kinds.most_common(1)[0][0] if kinds else _kind_of_lto(link)
        # The others stay as they were built, since the corpus could not make them again.
        modules = {
            name: path
            for name, path in sorted(unpacked.modules.items())
            if steps[name].lto == lto and not any(map(_CHANGES_BITCODE.match, steps[name].words))
        }
        options = tuple(unpacked.options)
        return links.StoredLink(os.path.realpath(binary), place, link.linker, lto, modules, options)

    def _check_size(self, link: links.StoredLink, binary: str) -> None:
        """Raises unless the link gives as much code, away from the build, as the binary has."""
        output = os.path.join(self._staging, "relinked")
        try:
            process.run([*link.command(), "-o", output], _NO_LIMITS, cwd=link.directory)
        except process.ToolError as error:
            raise errors.CorpusError(
                f"it fails away from the build: {driver.explain(error)}"
            ) from None
        again, built = _contents(output), _contents(binary)
        mismatch = (
            f"size mismatch: linking it again gives {again.text_size:,} bytes of text, and it has "
            f"{built.text_size:,}"
        )
        if again.code_size != built.code_size:
            raise errors.CorpusError(
                f"{mismatch}. If the build replaces or changes it after the link, give the "
                "linker's own output as --binary."
            )
        if again.text_size != built.text_size:
            self.warnings.append(f"{binary} has a {mismatch}. The difference is not in its code.")

    def _hidden(self, link: LinkRecord) -> list[str]:
        """The inputs that clang compiled in the build's tree, but not just now."""
        directories = [link.directory, *(step.directory for step in self._run.compiles)]
        tree = os.path.commonpath([os.path.realpath(each) for each in set(directories)])
        linked = {other.output for other in self._run.links}  # As by `ld -r`.
        jobs = (job for job in self._run.driver_jobs if "-cc1as" in job.arguments)
        assembled = {os.path.basename(job.output or "") for job in jobs}
        return [
            os.path.relpath(each.name, tree)
            for each in link_inputs.LinkInputs(link, self._origins).all
            if each.file.startswith(tree + "/") and not each.is_compiled and each.name not in linked
            if each.base_name not in assembled
            if each.is_bitcode or b"clang version" in each.content
        ]

    def _explain_unseen(self, binary: str) -> None:
        """With no record of a binary's link, goes by the command that clang's driver logged."""
        names = {os.path.basename(path) for path in (binary, os.path.realpath(binary))}
        jobs = {os.path.basename(job.output or ""): job for job in self._run.driver_jobs}
        job = next((jobs[name] for name in sorted(names & jobs.keys())), None)
        if self.has_lto and (not job or any(map(_ASKS_FOR_LTO.fullmatch, job.arguments))):
            raise _needs_lld(job.executable if job else "lld")
        made = {*jobs, *(os.path.basename(step.output) for step in self._run.compiles)}
        named = (word for word in (job.arguments if job else ()) if word.endswith(".o"))
        hidden = [w for w in named if w[0] not in "/-" and os.path.basename(w) not in made]
        self._report_hidden(binary, hidden)

    def _report_hidden(self, binary: str, hidden: list[str]) -> None:
        if hidden := list(dict.fromkeys(hidden)):
            self.warnings.append(
                f"{binary} is linked from objects that this build did not compile, which are not "
                f"in the corpus: {findings.first_few(hidden)}. Unless they are "
                f"prebuilt, they were up to date or came from a cache: {build_run.BUILD_AFRESH}"
            )


def _needs_lld(linker: str) -> errors.CorpusError:
    if not link_record.runs_lld([linker]):
        return errors.CorpusError(
            f"its linker, {linker}, is not lld, which tuning an -flto build needs. Link with "
            "-fuse-ld=lld."
        )
    return errors.CorpusError(
        "no lld was seen to link it, and tuning an -flto build needs that. Link with -fuse-ld=lld "
        "or ld.lld, and give the linker's output as --binary."
    )


def _kind_of_lto(link: LinkRecord) -> str:
    """lld numbers an object for each partition of full LTO, and then for each ThinLTO backend."""
    counts = (re.fullmatch(r"--?lto-partitions=(\d+)", word) for word in link.command)
    partitions = ["1", *(count[1] for count in counts if count)][-1]
    return "thin" if os.path.exists(link.file(f"code{partitions}")) else "full"


class _Contents(NamedTuple):
    """What tells one program from another, whether or not it has been stripped."""

    text_size: int
    code_size: int
    digest: str  # Of its code and constants.


def _contents(path: str) -> _Contents:
    if not objects.is_elf(path):
        raise errors.ObjectError(
            "only ELF links are, and this is another format. If the build converts the linker's "
            "output, give that output as --binary."
        )
    data = files.read_bytes(path)
    text_size, stored = objects.text_size_of(data, path), objects.code_and_constants(data, path)
    digest = hashlib.sha256(b"".join(content for content, _ in stored)).hexdigest()
    return _Contents(text_size, sum(len(code) for code, is_code in stored if is_code), digest)
