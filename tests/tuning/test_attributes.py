"""Frame pointers, function by function."""

import json

import pytest

from compiler_opt.llvm import objects
from compiler_opt.plans import plan
from tests import helpers

# Each saves many registers, and its unwind data has a row for every push and pop.
BODY = """(long a, long b, long c, long d, long e) {
    use(a); use(b); use(c); use(d); return use(e) + a + b + c + d; }"""
SOURCE = "long use(long); long leaf(long a) { return a + 1; }" + "".join(
    f"long {name}{BODY}" for name in ("one", "two", "wipe_key", "kept")
)


def tuned(root, source, **flags):
    (root / "a.c").write_text(source)
    words = [
        helpers.need("clang-22"),
        "--target=x86_64-linux-gnu",
        "-Oz",
        "-ffunction-sections",
        "-c",
        "a.c",
    ]
    entry = {"directory": str(root), "file": "a.c", "arguments": words}
    (root / "compile_commands.json").write_text(json.dumps([entry]))
    helpers.invoke("extract", input=root, output_dir=root / "corpus")
    gin = ["Tune.llvm_options=False", "Compile.inline=True", *flags.pop("gin", ())]
    helpers.invoke("tune", data_path=root / "corpus", output_path=root / "plan", gin=gin, **flags)
    return words, {key.changes for part in plan.parts(str(root / "plan")) for key in part.settings}


def test_a_frame_pointer_goes_where_it_pays_and_the_launcher_gives_that_size(tmp_path):
    words, changed = tuned(tmp_path, SOURCE, keep="^kept$")
    assert changed == {"one", "two"}
    result = helpers.read_json(tmp_path / "plan/result.json")
    env = {"COMPILER_OPT_PLAN": tmp_path / "plan", "COMPILER_OPT_STRICT": 1}
    helpers.run([helpers.LAUNCHER, *words], cwd=tmp_path, env=env)
    assert (
        objects.text_size(str(tmp_path / "a.o")) == result["policy_size"] < result["default_size"]
    )
    assert tuned(tmp_path, SOURCE, keep="^one$")[1] == {"two"}
    assert not tuned(tmp_path, SOURCE, gin=["Tune.attributes=False"])[1]


@pytest.mark.parametrize(
    ("assembly", "expected"),
    [('"" ::: "rbp"', False), ('"nop\\n\\tpush %%rbp; pop %%rbp" :', False), ('"nop"', True)],
)
def test_no_function_gets_one_where_assembly_may_use_that_register(tmp_path, assembly, expected):
    assert (
        bool(tuned(tmp_path, f"{SOURCE} void raw(void) {{ __asm__({assembly}); }}")[1]) == expected
    )
