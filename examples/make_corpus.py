"""Writes small C files, and extracts them as a corpus for the examples.

    python make_corpus.py training --seed 1

The files are generated, so they show the workflow and say nothing of real programs. Another seed
gives other files of the same kinds.
"""

import argparse
import json
import pathlib
import random
import subprocess
import sys


def straight(draw: random.Random, name: str) -> str:
    """Small functions that only compute."""
    return "".join(
        f"int {name}_{index}(int x, int y) {{ return x * {draw.randrange(3, 999)} + (y ^ x); }}\n"
        for index in range(draw.randrange(1, 4))
    )


def busy(draw: random.Random, name: str) -> str:
    """Functions that keep many values alive across calls."""
    text = ""
    for index in range(draw.randrange(2, 6)):
        values = [f"v{number}" for number in range(draw.randrange(5, 9))]
        calls = "".join(f"int {value} = source(x + {draw.randrange(99)});" for value in values)
        text += (
            f"int {name}_{index}(int x) {{ {calls} return source({' ^ '.join(values)}) + x; }}\n"
        )
    return text


def layered(draw: random.Random, name: str) -> str:
    """Helpers with a few callers each. Some have a buffer on the stack."""
    text = ""
    for index in range(draw.randrange(1, 4)):
        helper, steps = f"{name}_helper{index}", draw.randrange(4, 7)
        body = "".join(f"x = source(x * {draw.randrange(3, 99)}) + y;" for _ in range(steps))
        if draw.random() < 0.4:
            body = f"char buffer[{draw.randrange(64, 400)}]; fill(buffer, x); x += buffer[y];"
        text += f"static int {helper}(int x, int y) {{ {body} return x; }}\n"
        for caller in range(draw.randrange(2, 4)):
            call = f"source({helper}(source(x), y)) + y"
            text += f"int {name}_{index}_{caller}(int x, int y) {{ return {call}; }}\n"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=pathlib.Path)
    parser.add_argument("--modules", type=int, default=16)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clang", default="clang-22")
    given = parser.parse_args()
    draw, entries = random.Random(given.seed), []
    sources = pathlib.Path(f"{given.corpus}-sources").absolute()
    sources.mkdir(parents=True, exist_ok=True)
    for index in range(given.modules):
        name, kind = f"m{given.seed}_{index}", (straight, busy, layered, layered)[index % 4]
        declarations = "int source(int); void fill(char *, int);\n"
        (sources / f"{name}.c").write_text(declarations + kind(draw, name))
        words = [given.clang, "--target=x86_64-linux-gnu", "-Oz", "-c", f"{name}.c"]
        entries.append({"directory": str(sources), "file": f"{name}.c", "arguments": words})
    (sources / "compile_commands.json").write_text(json.dumps(entries))
    extract = ["compiler-opt", "extract", f"--input={sources}", f"--output_dir={given.corpus}"]
    sys.exit(subprocess.call(extract))


if __name__ == "__main__":
    main()
