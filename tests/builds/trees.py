"""A user's source tree, with a compilation database that each test writes."""

import json
import shlex

import pytest

from compiler_opt import errors
from compiler_opt.base import files
from compiler_opt.builds import extract
from compiler_opt.compiling import module_compiler
from compiler_opt.data import corpus
from compiler_opt.llvm import cc1, toolchain
from tests import helpers

SOURCE = """
void emit(const char *);
static void twice(void) { emit(TEXT); emit(TEXT); }
void entry(void) { twice(); emit("end"); }
"""
FLAGS = ["--target=x86_64-linux-gnu", "-Oz", "-DTEXT=\"a {b} 'c'\""]


def run_extract(source, output, edits=None, **options):
    return extract.extract(
        str(source), extract.Options(str(output), edits or corpus.FlagEdits(), **options)
    )


class Tree:
    def __init__(self, root, compiler):
        self.root, self.driver = root / "my é project", toolchain.driver(compiler.path)
        self.build, self.output, self.compiler = self.root / "build", root / "corpus", compiler
        self.build.mkdir(parents=True)
        (self.root / "a b.c").write_text(SOURCE)

    def entry(self, *words, front=(), source="../a b.c", **keys):
        arguments = [*front, *self.driver, *FLAGS, *words, "-c", source]
        return {"directory": str(self.build), "file": source, "arguments": arguments, **keys}

    def extract(self, *entries, encoding="utf-8", **options):
        text = json.dumps(entries, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        (self.build / "compile_commands.json").write_text(text, encoding, "surrogateescape")
        before = self.files()
        result = run_extract(self.build, self.output, **options)
        assert self.files() == before, "the user's tree is untouched"
        return result

    def files(self):
        return {path: path.is_file() and path.stat().st_mtime_ns for path in self.root.rglob("*")}

    def reason(self, entry, **options):
        """Why an entry gives no module."""
        with pytest.raises(errors.CorpusError, match="no module could be extracted") as raised:
            self.extract(entry, **options)
        return str(raised.value)

    def cc1_value(self, name, flag):
        return cc1.value_of(corpus.read_command(str(self.output / f"{name}.cmd")), flag)

    def compiled(self):
        """Each module's object, from the corpus alone."""
        compiler, result = module_compiler.ModuleCompiler(self.compiler.path), {}
        for module in corpus.load(str(self.output)).modules:
            with compiler.compile(module.file_paths, None) as compilation:
                result[module.name] = files.read_bytes(compilation.object_path)
        return result

    def built(self, *words, source="../a b.c"):
        helpers.run(self.entry(*words, "-o", "ref.o", source=source)["arguments"], cwd=self.build)
        return (self.build / "ref.o").read_bytes()


def as_command(entry):
    return {**entry, "arguments": None, "command": shlex.join(entry["arguments"])}
