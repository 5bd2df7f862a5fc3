import collections
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from compiler_opt import errors
from compiler_opt.data.snapshot import manifest
from compiler_opt.llvm import objects
from compiler_opt.rl import collector
from compiler_opt.testing import fakes
from tests import helpers

MODULES = {f"dir/m{index}": "ok" for index in range(6)}
WRITE = "Snapshot.mode='write'"


class Job:
    def __init__(self, root, compiler, modules=MODULES):
        self.root, self.output, self.log = root, root / "snapshot", root / "log"
        self.corpus = fakes.write_corpus(root / "corpus", compiler, modules)
        self.env = {
            "FAKE_CLANG_LOG": str(self.log),
            "FAKE_CLANG_GATE": str(root / "gate"),
            "COMPILER_OPT_CACHE": str(root / "cache"),
        }

    def command(self, **flags):
        flags = {"data_path": self.corpus, "output_path": self.output, "num_workers": 2, **flags}
        return helpers.command("collect", **flags)

    def run(self, ok=True, preexec_fn=None, **flags):
        self.log.write_text("")
        return helpers.run(self.command(**flags), ok=ok, env=self.env, preexec_fn=preexec_fn)

    def start(self, **flags):
        self.log.write_text("")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return psutil.Popen(self.command(**flags), env={**os.environ, **self.env}, **pipes)

    def compiles(self):
        return collections.Counter(self.log.read_text().split())

    def records(self):
        return sorted(collector.records_of(manifest.load(str(self.output))))

    def open_gate(self):
        (self.root / "gate").touch()


@pytest.fixture
def job(tmp_path, fake_clang):
    return Job(tmp_path, fake_clang)


def test_real_traces_are_read_back_with_the_builds_own_sizes(project, tmp_path):
    flags = {
        "data_path": project.corpus,
        "output_path": tmp_path / "s",
        "gin_files": "configs/inlining.gin",
    }
    helpers.tool("collect", cwd=tmp_path, **flags)
    traces = helpers.examples(tmp_path / "s")
    assert set(traces) == set(project.objects) - {"main.cc.o"}
    for name, trace in traces.items():
        size = objects.text_size(str(project.build_dir / name))
        assert trace.context.feature["default_size"].int64_list.value == [size]
    assert project.compiler.version in helpers.tool("snapshot", "info", tmp_path / "s").stdout


def test_the_same_seed_gives_the_same_traces_for_any_workers(job):
    policy, found = helpers.threshold_policy(job.root / "policy", 30), []
    for workers, seed in ((1, 7), (2, 7), (2, 8)):
        sample = ["Collect.sample=True", "Snapshot.mode='write'"]
        job.run(policy_path=policy, num_workers=workers, seed=seed, gin=sample)
        found.append(sorted(helpers.stored_tensors(job.output)))
    assert found[0] == found[1] != found[2]


def test_an_unchanged_run_compiles_nothing_and_any_change_is_another_snapshot(job, tmp_path):
    policy = helpers.threshold_policy(job.root / "policy", 30)
    job.run(policy_path=policy)
    assert set(job.compiles().values()) == {2}
    assert "Nothing changed" in job.run(policy_path=policy).stdout
    assert not job.compiles()
    helpers.threshold_policy(policy, 80)
    assert "left as it is" in job.run(ok=False, policy_path=policy).stderr
    job.run(policy_path=policy, gin=[WRITE])
    assert set(job.compiles().values()) == {1}, "default sizes were kept"
    (job.corpus / "dir/m0.bc").write_text("ok\n5 1")
    (job.corpus / "dir/m1.cmd").write_bytes(b"-cc1\0-Os\0")
    assert "left as it is" in job.run(ok=False, policy_path=policy).stderr
    job.run(policy_path=policy, gin=[WRITE])
    assert {name for name, count in job.compiles().items() if count == 2} == {"m0.bc", "m1.bc"}
    other = fakes.install(tmp_path / "other")
    job.run(policy_path=policy, gin=[f"clang_path='{other}'", WRITE])
    assert set(job.compiles().values()) == {2}


def test_only_the_mode_write_replaces_traces(job):
    job.run()
    stored = helpers.stored_tensors(job.output)
    assert WRITE in job.run(ok=False, module_filter="m1").stderr
    assert not job.compiles()
    (other := job.root / "other.tfrecord").write_bytes(b"")
    with pytest.raises(errors.SnapshotError, match="left as it is"):
        helpers.invoke("snapshot", "import", other, output_path=job.output)
    assert helpers.stored_tensors(job.output) == stored
    (job.output / "manifest.json").write_text("{")
    assert "manifest.json is damaged" in job.run(ok=False).stderr
    assert list(job.output.glob("*/*.shard/*"))
    job.run(module_filter="m1", gin=[WRITE])
    assert [record.name for record in job.records()] == ["dir/m1"]


def test_a_damaged_snapshot_is_collected_again(job):
    job.run()
    next(job.output.glob("*/*.shard/*")).write_bytes(b"")
    assert "Collecting again" in job.run().stderr
    assert len(helpers.stored_tensors(job.output)) == len(MODULES)


def test_the_performance_file_is_mlgos_and_keeps_names_as_text(tmp_path, fake_clang):
    job = Job(
        tmp_path, fake_clang, {"=1+1": ("ok", [(20, 1)]), "a,b": ("ok", [(0, 1)]), "other": "ok"}
    )
    policy = helpers.threshold_policy(tmp_path / "policy", 30)
    job.run(policy_path=policy, module_filter="[=,]", output_performance_path=tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == './=1+1,default,1000,980\n"a,b",default,960,960\n'


def test_sampling_rate_takes_a_share(job):
    job.run(sampling_rate=0.5)
    assert len(job.records()) == 3


FAULTS = {
    "crash": "killed by signal 6",
    "hang": "deadline",
    "deaf": "deadline",
    "flood": "printed without end",
    "garbage": "broke the interactive protocol",
    "cut": "middle of a record",
    "exit": "wrote no object",
    "hog": "memory cap",
    "corrupt": "Invalid bitcode",
}


@pytest.mark.slow
def test_each_fault_costs_one_module(tmp_path, fake_clang):
    job = Job(tmp_path, fake_clang, {**MODULES, **{mode: mode for mode in FAULTS}, "lost": "ok"})
    (job.corpus / "lost.bc").unlink()
    limits = ["Compile.deadline_seconds=4", "Compile.memory_cap_mb=200"]
    assert "10 of 16 modules failed" in job.run(ok=False, gin=limits, num_workers=4).stderr
    assert not manifest.exists(str(job.output))
    shown = job.run(gin=[*limits, "Compile.max_failure_share=0.7"], num_workers=4).stderr
    assert [record.name for record in job.records()] == sorted(MODULES)
    failures = {
        f["name"]: f["message"] for f in manifest.load(str(job.output)).metadata["failures"]
    }
    for mode, cause in FAULTS.items():
        assert cause in failures[mode]
        assert f"{mode}.bc -o" in failures[mode]
    assert len(shown) < 50_000
    assert not helpers.processes_naming(job.corpus)


def test_nothing_collected_is_an_error_that_keeps_the_earlier_snapshot(job, fake_clang):
    job.run()
    fakes.write_corpus(job.corpus, fake_clang, {"a": ("ok", []), "b": "empty"})
    assert "nothing was collected" in job.run(ok=False, gin=[WRITE]).stderr
    assert len(job.records()) == len(MODULES)


def test_the_users_own_directory_is_never_emptied(job):
    job.output.mkdir()
    (job.output / "manifest.json").write_text("mine")
    assert "holds other files" in job.run(ok=False).stderr
    assert [path.read_text() for path in job.output.iterdir()] == ["mine"]


def gated(tmp_path, fake_clang):
    """The last module to start waits until the gate opens."""
    return Job(tmp_path, fake_clang, {**MODULES, "last": ("gate", [(20, 1)])})


def journalled(job):
    runs = [path.parent for path in job.output.glob("*/pending.json")]
    return sum(
        (run / "journal.jsonl").read_text().count("\n")
        for run in runs
        if (run / "journal.jsonl").exists()
    )


def test_a_killed_run_resumes_and_counts_each_module_once(tmp_path, fake_clang):
    job, policy = gated(tmp_path, fake_clang), helpers.threshold_policy(tmp_path / "policy", 30)
    job.run(module_filter="m0")
    process = job.start(policy_path=policy, gin=[WRITE])
    helpers.wait_for(lambda: journalled(job) == len(MODULES))
    process.kill()
    process.communicate()
    assert [record.name for record in job.records()] == ["dir/m0"]
    (run,) = (path.parent for path in job.output.glob("*/pending.json"))
    for path in (run / "journal.jsonl", *run.glob("*.shard/*")):
        with open(path, "ab") as file:
            file.write(b"[half a wri")
    job.open_gate()
    assert "had finished 6 modules" in job.run(policy_path=policy, gin=[WRITE]).stdout
    assert set(job.compiles()) == {"last.bc"}
    assert sorted(helpers.examples(job.output)) == sorted([*MODULES, "last"])
    for record in job.records():
        assert record.moving_average == pytest.approx(
            0.8 * record.default_size + 0.2 * record.policy_size
        )


def test_a_full_disk_keeps_the_earlier_snapshot_and_the_run_resumes(tmp_path, fake_clang):
    job = Job(tmp_path, fake_clang, {f"m{i}": ("ok", [(90, 1)] * 300) for i in range(8)})
    job.run(module_filter="m0")
    raw = ["Snapshot.compression=None", WRITE]
    failed = job.run(
        ok=False,
        gin=raw,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000,) * 2),
    )
    assert "cannot write" in failed.stderr
    assert len(job.records()) == 1
    assert "Resumed" in job.run(gin=raw).stdout
    assert len(helpers.examples(job.output)) == 8


def test_of_two_racing_writers_one_wins_whole(tmp_path, fake_clang):
    job = gated(tmp_path, fake_clang)
    racers = [job.start(seed=seed, gin=["Snapshot.mode='write'"]) for seed in (1, 2)]
    helpers.wait_for(lambda: job.compiles()["last.bc"] == 2)
    job.open_gate()
    outputs = [racer.communicate()[0] for racer in racers]
    assert sorted(racer.returncode for racer in racers) == [0, 1], outputs
    winner = 1 + [racer.returncode for racer in racers].index(0)
    assert manifest.load(str(job.output)).metadata["seed"] == winner
    assert len(helpers.stored_tensors(job.output)) == 7
    assert len(list(job.output.glob("run-*"))) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_signalled_collector(tmp_path, fake_clang, number):
    job = Job(tmp_path, fake_clang, {"a": "hang", "b": "hang"})
    process = job.start()
    helpers.wait_for(lambda: len(job.compiles()) == 2)
    family = process.children(recursive=True)
    process.send_signal(number)
    helpers.wait_for(lambda: not any(map(helpers.is_running, family)), 5)
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode != 0


def test_real_clang_dies_with_its_host(project):
    program = """if True:
        import sys, time
        from compiler_opt.llvm import session
        from compiler_opt.rl import inlining_runner
        class Stuck(session.Advisor):
            def advise(self, observation):
                print(flush=True), time.sleep(60)
        runner = inlining_runner.InliningRunner(sys.argv[1], None)
        with runner.compiler.compile(sys.argv[2:], Stuck()): pass
    """
    paths = [project.corpus / f"a_util.cc.o.{suffix}" for suffix in ("bc", "cmd")]
    with psutil.Popen(
        [sys.executable, "-c", program, project.compiler.path, *paths], stdout=subprocess.PIPE
    ) as host:
        host.stdout.readline()
        family = host.children(recursive=True)
        assert any("-cc1" in member.cmdline()[:2] for member in family)
        host.kill()
    helpers.wait_for(lambda: not any(map(helpers.is_running, family)), 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_worker_costs_one_retry(tmp_path, fake_clang, number):
    job = gated(tmp_path, fake_clang)
    process = job.start(num_workers=1)
    helpers.wait_for(lambda: job.compiles()["last.bc"])
    (worker,) = (child for child in process.children() if child.children())
    family = worker.children(recursive=True)
    worker.send_signal(number)
    helpers.wait_for(lambda: not any(map(helpers.is_running, family)), 5)
    job.open_gate()
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode == 0
    assert job.compiles() == {**{f"m{index}.bc": 1 for index in range(6)}, "last.bc": 2}
    assert len(job.records()) == 7


def test_llvm_size_confirms_every_default_size_in_one_run(tmp_path):
    clang = fakes.install(tmp_path / "bin")
    true_tool = (tmp_path / "bin/llvm-size").rename(tmp_path / "true-size")
    fakes.script(tmp_path / "bin/llvm-size", f'echo $# >>{tmp_path}/runs; {true_tool} "$@"')
    Job(tmp_path, clang).run(policy_path=helpers.threshold_policy(tmp_path / "policy", 30))
    assert (tmp_path / "runs").read_text().split() == [str(len(MODULES))]


@pytest.mark.parametrize(
    ("body", "cause"),
    [("echo text; echo 7", "finds 7 bytes in the object of"), ("exit 3", "cannot check")],
)
def test_a_size_that_llvm_size_denies_stops_every_run_until_it_is_named(tmp_path, body, cause):
    job = Job(tmp_path, fakes.install(tmp_path / "bin"), {"a": "ok"})
    tool = fakes.script(tmp_path / "bin/llvm-size", body)
    policy = helpers.threshold_policy(tmp_path / "policy", 30)
    for _ in range(2):  # Neither the journal nor the cache may keep the size.
        assert cause in job.run(ok=False, policy_path=policy).stderr
    flags = {"data_path": job.corpus, "policy_path": policy, "output_path": tmp_path / "e.json"}
    assert cause in helpers.error_of("evaluate", env=job.env, **flags)
    fakes.script(tool, "echo text; echo 7")
    job.run(gin=[f"llvm_size_path='{tool}'"])
    assert [record.default_size for record in job.records()] == [7]
