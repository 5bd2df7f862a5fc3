import pytest

from compiler_opt.binary import link_model
from compiler_opt.llvm.objects.parts import Piece, SymbolTable


def strong(size, *references):
    return Piece(size, "strong", references)


def weak(size, *references, content=0):
    return Piece(size, "weak", references, content=content)


@pytest.fixture
def model():
    def make(modules, linked, imported=(), folded=None):
        symbols = {name: [(address, 0)] for address, name in enumerate(linked.split())}
        image = SymbolTable(1000, symbols, frozenset(), frozenset(imported), folded or {})
        return link_model.ProgramModel({"binary": image}, modules)

    return make


def change(model, module, pieces):
    before = model.size
    model.replace(module, pieces)
    return model.size - before


def test_discarded_sections_and_unpulled_members_count_for_nothing(model):
    found = model(
        {"a": {"main": strong(10), "dead": strong(90)}, "b": {"idle": strong(50)}}, "main"
    )
    assert not found.counts("b")
    assert change(found, "a", {"main": strong(12), "dead": strong(1)}) == 2


def test_a_comdat_function_goes_only_when_every_module_drops_it(model):
    modules = {
        name: {name: strong(10, "shared"), "shared": weak(size)}
        for name, size in (("a", 40), ("b", 45))
    }
    found = model(modules, "a shared b")
    assert found.users("shared") == {"a", "b"}
    assert change(found, "b", {"b": strong(10, "shared"), "shared": weak(44)}) == 0
    assert change(found, "a", {"a": strong(20)}) == 10 + 4, "b's copy takes over"
    assert change(found, "b", {"b": strong(20)}) == 10 - 44


def test_without_garbage_collection_what_a_discarded_copy_calls_stays(model):
    first = {"a": strong(10, "f"), "f": weak(20, "g"), "g": weak(30)}
    modules = {"a": first, "b": {"b": strong(10, "f"), "f": first["f"], "g": first["g"]}}
    found = model(modules, "a f g b")
    assert change(found, "a", {"a": first["a"], "f": weak(25)}) == 5


@pytest.mark.parametrize("linkage", ["weak", "local"])  # LTO makes nearly everything local.
def test_folded_code_is_paid_for_once(model, linkage):
    twins = dict.fromkeys("fg", Piece(30, linkage, (), content=7))
    found = model(
        {"a": {"main": strong(10, "f", "g"), **twins}}, "main f g", folded={"f": "f", "g": "f"}
    )
    sizes = found.size_model("a", set()).weigh({"main": strong(10, "f", "g"), **twins})
    assert [*map(sizes.share, ("main", "f", "g", "absent"))] == [10, 15, 15, 0]
    assert change(found, "a", {"main": strong(25, "g"), "g": twins["g"]}) == 15
    assert change(found, "a", {"main": strong(40)}) == 15 - 30


def test_an_import_costs_until_its_last_use_goes(model):
    found = model({"a": {"main": strong(10, "puts")}}, "main", imported=["puts"])
    assert change(found, "a", {"main": strong(10)}) == -71


@pytest.mark.parametrize(("marker", "saved"), [("", 30), ("_IO_stdin_used", 0)])
def test_a_binary_with_no_dead_code_shows_by_its_start_up_code_how_it_was_linked(
    model, marker, saved
):
    modules = {"a": {"main": strong(10, "f"), "f": strong(30)}}
    found = model(modules, f"main f {marker}", imported=["__libc_start_main"])
    assert change(found, "a", {"main": strong(10), "f": strong(30)}) == -saved


def test_in_a_library_every_external_function_stays(model):
    api = {f"api{n}": strong(10) for n in range(5)}
    found = model(
        {"a": {**api, "f": strong(10, "g"), "g": strong(30), "dead": weak(1)}},
        " ".join([*api, "f g"]),
    )
    assert change(found, "a", {**api, "f": strong(12), "g": strong(30)}) == 2
