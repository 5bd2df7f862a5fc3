import errno
import os
import subprocess

import pytest

from compiler_opt import errors
from compiler_opt.builds import extract
from compiler_opt.compiling.workers import cluster
from compiler_opt.llvm import objects
from compiler_opt.testing import fakes
from tests import dask_cluster, helpers
from tests.builds import trees


@pytest.mark.slow
def test_collect_evaluate_and_tune_give_what_a_local_run_gives(address, project, tmp_path):
    policy, found = helpers.threshold_policy(tmp_path / "policy", 60), []
    for name, flags in (("local", {}), ("remote", {"scheduler_address": address})):
        out, flags = tmp_path / name, {**flags, "data_path": project.corpus, "policy_path": policy}
        helpers.tool("collect", output_path=out / "s", gin=["Collect.sample=True"], **flags)
        helpers.tool("evaluate", output_path=out / "e.json", **flags)
        helpers.tool(
            "tune", output_path=out / "p", binary=project.binary, max_compiles_per_module=8, **flags
        )
        plan = [path.read_text() for path in sorted(out.glob("p/rules/*/*"))]
        found.append(
            (sorted(helpers.stored_tensors(out / "s")), helpers.read_json(out / "e.json"), plan)
        )
    assert found[0] == found[1]


@pytest.mark.slow
def test_online_training_runs_on_the_cluster(address, project, tmp_path):
    short = ["Train.rounds=1", "Imitation.steps_per_round=20", "Cloning.steps_per_round=2"]
    helpers.invoke(
        "train", root_dir=tmp_path, data_path=project.corpus, scheduler_address=address, gin=short
    )
    assert helpers.read_json(tmp_path / "training.json")["curve"][-1]["compiles"] > 4


def test_workers_use_their_own_copies_and_one_may_die(tmp_path, fake_clang):
    modules = {f"m{index}": "gate" for index in range(8)}
    data, log, gate = (
        fakes.write_corpus(tmp_path / "c", fake_clang, modules),
        tmp_path / "log",
        tmp_path / "gate",
    )
    env = {"FAKE_CLANG_GATE": str(gate), "FAKE_CLANG_LOG": str(log)}
    log.touch()
    with dask_cluster.start(tmp_path / "cluster", [env, env]) as (address, workers):
        words = helpers.command(
            "collect", data_path=data, output_path=tmp_path / "remote", scheduler_address=address
        )
        with subprocess.Popen(words, env=os.environ) as run:
            helpers.wait_for(lambda: len(log.read_text().split()) == 2)
            workers[0].kill()
            gate.touch()
    assert run.returncode == 0
    assert set(log.read_text().split()) == {"module.bc"}, "no worker opened the corpus's own files"
    helpers.tool("collect", data_path=data, output_path=tmp_path / "local", env=env)
    remote, local = (
        sorted(helpers.stored_tensors(tmp_path / name)) for name in ("remote", "local")
    )
    assert remote == local


def test_a_worker_with_another_compiler_is_refused_by_name(tmp_path, fake_clang):
    data = fakes.write_corpus(tmp_path / "c", fake_clang, {"a": "ok"})
    with dask_cluster.start(tmp_path / "cluster", [{"FAKE_CLANG_VERSION": "21.0.0"}]) as (
        address,
        _,
    ):
        error = helpers.error_of(
            "collect", data_path=data, output_path=tmp_path / "s", scheduler_address=address
        )
    assert "worker node0" in error
    assert "this run uses fake clang version 22.0.0" in error


def test_a_worker_with_another_release_is_refused_by_name(tmp_path, fake_clang):
    data = fakes.write_corpus(tmp_path / "c", fake_clang, {"a": "ok"})
    (tmp_path / "old/compiler_opt").mkdir(parents=True)
    (tmp_path / "old/compiler_opt/__init__.py").write_text("__version__ = '0.0.1'")
    workers = [{}, {"PYTHONPATH": str(tmp_path / "old")}]
    with dask_cluster.start(tmp_path / "cluster", workers) as (address, _):
        error = helpers.error_of(
            "collect", data_path=data, output_path=tmp_path / "s", scheduler_address=address
        )
    assert "worker node1" in error
    assert "has compiler-opt 0.0.1" in error


def test_workers_are_sent_the_files_that_a_module_carries(address, tmp_path, compiler):
    tree = trees.Tree(tmp_path, compiler)
    (tree.root / "logo.bin").write_bytes(bytes(1000))
    (tree.root / "a b.c").write_text(trees.SOURCE + 'asm(".incbin \\"../logo.bin\\"");')
    tree.extract(tree.entry("-o", "deep/a.o"))
    tree.built()
    (tree.root / "logo.bin").unlink()
    flags = {"output_path": tmp_path / "s", "output_performance_path": tmp_path / "sizes.csv"}
    helpers.tool("collect", data_path=tree.output, scheduler_address=address, **flags)
    size = objects.text_size(str(tree.build / "ref.o"))
    assert (tmp_path / "sizes.csv").read_text() == f"deep/a.o,default,{size},{size}\n"


def _relink(link, output):
    subprocess.run([*link.command(), "-o", output], cwd=link.directory, check=True)
    return link.directory, link.digest(), objects.text_size(output)


def test_a_link_is_sent_to_a_worker_that_has_the_same_lld(tmp_path):
    helpers.need("clang-22"), helpers.need("ld.lld-22")
    (tmp_path / "a.c").write_text("int main(void) { return 0; }")
    build = f"cd {tmp_path} && clang-22 -Oz -flto -fuse-ld=lld a.c -o app"
    binary, output = str(tmp_path / "app"), str(tmp_path / "again")
    summary = extract.extract_build(
        build, extract.Options(str(tmp_path / "corpus"), binaries=[binary])
    )
    (link,), theirs = summary.links, tmp_path / "ld.lld"
    theirs.symlink_to(link.linker)
    worker = {"COMPILER_OPT_LLD": str(theirs), "PYTHONPATH": os.getcwd()}
    with (
        dask_cluster.start(tmp_path / "cluster", [worker]) as (address, _),
        cluster.DaskExecutor(address) as executor,
    ):
        directory, digest, size = executor.submit(_relink, link, output).result()
        assert directory.startswith(str(tmp_path / "cluster"))
        assert (digest, size) == (link.digest(), objects.text_size(binary))
        theirs.unlink()
        theirs.write_text("#!/bin/sh\necho LLD 9.0.0")
        theirs.chmod(0o755)
        with pytest.raises(errors.ToolchainError, match=r"worker node0 .* has LLD 9\.0\.0, and"):
            executor.submit(_relink, link, output).result()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.ETIMEDOUT])
def test_a_tasks_own_os_error_is_not_blamed_on_the_scheduler(address, number):
    with cluster.DaskExecutor(address) as executor:
        future = executor.submit(exec, f"raise OSError({number}, 'of my own')", {})
        with pytest.raises(errors.Error, match=r"failed on worker node\d .*of my own"):
            future.result(30)
        assert executor.submit(abs, -2).result(30) == 2


def test_a_cluster_with_no_workers_is_an_error_whatever_dask_calls_a_timeout(address, monkeypatch):
    class AsInPython310(Exception):
        pass

    def wait(*_):
        raise AsInPython310("Only 0/1 workers arrived")

    monkeypatch.setattr(cluster.distributed, "TimeoutError", AsInPython310)
    monkeypatch.setattr(cluster.distributed.Client, "wait_for_workers", wait)
    with pytest.raises(errors.Error, match="Only 0/1 workers arrived.*`dask worker`"):
        cluster.DaskExecutor(address)
