"""Training and judging by linked bytes, with real clang and lld."""

import dataclasses
import sys

import pytest

from compiler_opt.compiling import compiled
from compiler_opt.compiling.workers import executors
from compiler_opt.data import corpus
from compiler_opt.llvm import objects
from compiler_opt.llvm.objects.parts import WEAK, Piece
from compiler_opt.policies import storage
from compiler_opt.rl.workspace import LearningWorkspace
from compiler_opt.shrink.search import flip_traces
from compiler_opt.training import validation
from tests import helpers
from tests.shrink.search.lto_project import LtoProject


def test_a_module_gets_its_part_of_each_shared_function_that_it_drops_or_takes_on():
    def code(**sizes):
        return compiled.CompiledModule({}, {n: Piece(s, WEAK, ()) for n, s in sizes.items()})

    before, after = code(gone=90, own=50, stays=70, other=8), code(stays=10, new=20)
    users = {"gone": 2, "own": 0, "stays": 1, "new": 3, "other": 1}
    names = {"gone", "own", "stays", "new"}
    assert flip_traces.shared_part(names, before, after, users) == 90 / 3 - 20 / 4


def test_a_corpus_is_judged_by_its_binary_and_each_corpus_counts_alike(tmp_path, compiler):
    built = helpers.Project(tmp_path, compiler)
    built.build()
    built.extract()
    plain, policy = objects.text_size(str(built.binary)), str(tmp_path / "eager")
    helpers.threshold_policy(tmp_path / "eager", 400)
    data = corpus.load(str(built.corpus))
    with_binary = dataclasses.replace(data, origin={"binaries": [str(built.binary)]})
    spaces = [LearningWorkspace(found, built.compiler) for found in (with_binary, data)]
    linked, in_objects, both = (
        validation.Validation(chosen, executors.InlineExecutor()).sizes_under(policy)
        for chosen in (spaces[:1], spaces[1:], spaces)
    )
    built.build(policy=policy, guards=0, strict=1)
    real = objects.text_size(str(built.binary))
    assert linked[0] == plain != in_objects[0]
    assert linked[1] - plain == pytest.approx(real - plain, rel=0.15)
    ratios = [after / before for before, after in (linked, in_objects, both)]
    assert ratios[2] ** 2 == pytest.approx(ratios[0] * ratios[1])
    assert list(map(validation.is_linked, spaces)) == [True, False]
    built.binary.unlink()
    assert not validation.is_linked(spaces[0])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="links with ld.lld")
def test_imitation_learns_at_a_link_and_is_judged_by_another_corpus(tmp_path, project, capsys):
    lto, run = LtoProject(tmp_path / "lto", "full"), tmp_path / "run"
    lto.extract()
    plain = objects.text_size(str(lto.binary))
    quick = ["Train.rounds=2", "Imitation.steps_per_round=300", "Cloning.steps_per_round=5"]
    flags = {"data_path": lto.corpus, "validation_path": lto.corpus, "root_dir": run}
    helpers.invoke("train", gin=quick, **flags)
    assert "of held-out linked text" in capsys.readouterr().out
    assert storage.load(str(run / "policy")).uses_link
    lto.build(policy=run / "policy", guards=0, strict=1)
    curve = helpers.read_json(run / "training.json")["curve"]
    best = min(point["held_out_policy_size"] for point in curve)
    assert objects.text_size(str(lto.binary)) == pytest.approx(best)
    assert best < plain

    flags = {"snapshot_path": tmp_path, "validation_path": project.corpus, "root_dir": run}
    assert "Give --data_path too" in helpers.tool("train", ok=False, **flags).stderr
