"""What a search gets from few trials of a link, with real clang and lld."""

import sys

import pytest

from compiler_opt.compiling import rules
from compiler_opt.compiling.kinds import InliningRule
from compiler_opt.compiling.workers import executors
from compiler_opt.shrink.guards.settings import Guards
from compiler_opt.shrink.screen import screen
from compiler_opt.shrink.search import credit, flips, link_program
from compiler_opt.shrink.search.moves.first_guess import FirstGuess
from compiler_opt.shrink.search.unit_climb import UnitClimb
from compiler_opt.tools import setup
from tests import helpers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="links with ld.lld")
BARE = "-nostdlib -static -Wl,-e,main"
EMIT = "volatile int sink; __attribute__((noinline)) void emit(int x) { sink = x; }\n"


def climb_for(root, source, flags=""):
    (root / "a.c").write_text(source)
    helpers.need("ld.lld-22")
    clang = f"{helpers.need('clang-22')} -w -Oz -flto {flags}"
    build = f"{clang} -c a.c && {clang} -fuse-ld=lld -Wl,--gc-sections a.o -o app"
    helpers.tool("extract", build_command=build, binary="app", output_dir="corpus", cwd=root)
    program = link_program.program_for(setup.open_corpus(str(root / "corpus")), ())
    program.compile_plain(executors.InlineExecutor())
    program.install_guards(Guards(), (), screen.Known())
    return UnitClimb(program.job("app"))


def test_the_first_guess_judges_many_callees_of_one_caller_in_two_links(tmp_path):
    small = [f"void small{n}(int x) {{ emit(x + {n}); emit({n}); }}\n" for n in range(1, 9)]
    large = "void large(int x) {" + "".join(f"emit(x ^ {n});" for n in range(1, 9)) + "}\n"
    calls = "".join(f"small{n}(sink); small{n}(sink);" for n in range(1, 9))
    main = f"int main(void) {{ {calls} {'large(sink);' * 3} }}"
    flags = f"--target=aarch64-linux-gnu -mno-outline -funwind-tables {BARE}"
    climb = climb_for(tmp_path, EMIT + "".join(small) + large + main, flags)
    plain = climb.cost
    assert len(flips.independent(f for f in climb.possible(climb.measurement) if f.answer)) == 1
    assert climb.take(FirstGuess(climb).turn(0)) <= 2
    assert climb.settings == {InliningRule(f"small{n}"): rules.ALWAYS for n in range(1, 9)}
    assert climb.cost < plain
    assert climb.take(FirstGuess(climb).turn(0)) == 0


def test_flips_are_told_apart_though_their_callers_share_outlined_code(tmp_path):
    shared = "sink = sink * 77 + 3; sink ^= 0x1234; sink = sink * 99 - 5;"
    source = EMIT + "".join(
        f"void leaf{n}(int x) {{ emit(x + {n}); emit({n}); }}\n"
        f"void host{n}(void) {{ leaf{n}(sink); {shared} leaf{n}(sink); emit({n}); }}\n"
        for n in range(1, 5)
    )
    main = "void (*volatile hosts[])(void) = {host1, host2, host3, host4};"
    main += "int main() { hosts[sink](); }"
    climb = climb_for(tmp_path, source + main, f"--target=aarch64-linux-gnu {BARE}")
    assert b"OUTLINED_FUNCTION" in (tmp_path / "app").read_bytes()
    before = climb.measurement
    assert not [name for name in before.pieces if name.startswith("OUTLINED")]
    chosen = [f for f in climb.possible(before) if f.answer and f.setting.scope.value == "unit"]
    chosen = flips.independent(flip for flip in chosen if flip.setting.name.startswith("leaf"))
    after = climb.measure(flips.applied(chosen, {}))
    weighed = tuple(climb.job.size_model.weigh(code.pieces) for code in (before, after))
    effects = credit.split(chosen, before, after, weighed)
    assert [len(effect.flips) for effect in effects if effect.flips] == [1, 1, 1, 1]


@pytest.mark.parametrize(("function", "is_certain"), [("strlen", True), ("reallocarray", False)])
def test_a_new_import_passes_only_if_the_plain_binary_needs_its_version(
    tmp_path, function, is_certain
):
    source = "int puts(); int f(); int main(int n, char **v) { puts(*v); return CALL; }"
    climbs = []
    for name, call in (("plain", "n"), ("trial", f"{function}(*v, n, n)")):
        (tmp_path / name).mkdir()
        text = source.replace("f()", f"{function}()").replace("CALL", call)
        climbs.append(climb_for(tmp_path / name, text, "-fno-builtin"))
    found = climbs[0].job.guards.check(climbs[1].measurement)
    assert [each.name for each in found] == ([] if is_certain else [function])
