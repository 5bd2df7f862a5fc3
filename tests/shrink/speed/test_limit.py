import random
import sys

import pytest

from compiler_opt import errors
from compiler_opt.builds import user_build
from compiler_opt.shrink.speed import benchmark, counters, limit, ratios

TASK_CLOCK = 1, 1  # Stands in for a counter of instructions, which few virtual machines have.


@pytest.mark.parametrize(
    ("printed", "cost"),
    [
        ("cost: 12", 12),
        ("warming up\r\ncost: 1,234,567\r\n\r\n", 1234567),
        ("\ufeffCost :\t0.25 ", 0.25),
        ("cost: 1.5e9", 1.5e9),
        ("cost: 12\ndone", None),
        ("total cost: 12", None),
        ("", None),
    ],
)
def test_a_cost_is_read_as_people_print_it(printed, cost):
    assert benchmark.own_cost(printed) == cost


@pytest.mark.parametrize("text", ["", "0", "-3", "1,5", "12 ms", "nan", "inf", "1e999", "0x10"])
def test_a_cost_that_could_be_misread_is_refused(text):
    with pytest.raises(benchmark.BenchmarkError, match="Make its last line `cost: N`"):
        benchmark.own_cost(f"cost: {text}")


@pytest.mark.parametrize(("count", "cut"), [(6, 0), (8, 0), (9, 1), (17, 4), (50, 17)])
def test_the_interval_is_that_of_the_sign_test(count, cut):
    ratio = ratios.of_pairs([(1, at) for at in range(1, count + 1)])
    assert (ratio.low, ratio.middle, ratio.high) == (1 + cut, (count + 1) / 2, count - cut)


class Fake(benchmark.Benchmark):
    """The binary holds its time and its count of instructions. The machine drifts."""

    def __init__(self, command, seconds, event=None, pipefail=False, binary=None, noise=0):
        super().__init__(command, seconds)
        self.binary, self.noise, self.random, self.drift = binary, noise, random.Random(0), 1

    def run(self, variables=None):
        if not self.binary:
            return benchmark.Run(None, 1, 0, 0)
        if not self.binary.exists():
            raise benchmark.BenchmarkError("not found")
        seconds, count = map(float, self.binary.read_text().split())
        self.drift *= 1.002
        seconds *= self.drift * self.random.lognormvariate(0, self.noise)
        return benchmark.Run(None, int(count) or None, seconds, seconds)


@pytest.mark.parametrize(
    ("old", "new", "noise", "verdict"),
    [
        ("1 0", "1.01 0", 0.003, "met"),
        ("1 0", "1.03 0", 0.003, "exceeded"),
        ("1 0", "1.001 0", 0.2, "unknown"),
        ("1 0", "2 0", 0.2, "exceeded"),
        ("1 1e9", "1 1.01e9", 0.2, "met"),
        ("1 1e9", "1 1.03e9", 0.2, "exceeded"),
        ("1 1e9", "1.1 0.9e9", 0.003, "exceeded"),
    ],
)
def test_a_limit_is_met_only_if_the_interval_shows_it(tmp_path, old, new, noise, verdict):
    (binary := tmp_path / "app").write_text(old)
    held = limit.Limit(
        Fake("", 1, binary=binary, noise=noise), [str(binary)], 0.02, 60, str(tmp_path)
    )
    binary.write_text(new)
    trial = held.judge("trial", 1)
    assert (trial.verdict, binary.read_text()) == (verdict, new)
    assert (trial.cpu_time is None) == old.endswith(" 0")


@pytest.mark.parametrize(("usual", "rare"), [(1000, 1100), (1100, 1000)])
def test_the_median_neither_meets_nor_exceeds_the_limit(tmp_path, usual, rare):
    shipped = "echo >>old; echo cost: $(($(wc -l <old) == 1 ? 990 : 1000))"  # So it is not steady.
    binary, held = limit_for(tmp_path, "sh app", shipped)
    binary.write_text(f"echo >>new; echo cost: $(($(wc -l <new) % 5 > 2 ? {rare} : {usual}))")
    trial = held.judge("trial", 1)
    assert (trial.cost.low, trial.cost.middle, trial.cost.high) == (1, usual / 1000, 1.1)
    assert trial.verdict == "unknown"


def test_a_crash_in_a_pipeline_is_no_low_cost(tmp_path):
    binary, held = limit_for(tmp_path, "sh app | sed 's/^/cost: /'", "echo 100")
    binary.write_text("echo 3; kill -SEGV $$")
    with pytest.raises(benchmark.BenchmarkError):
        held.judge("trial", 1)


def test_a_benchmark_that_now_fails_as_shipped_too_blames_no_trial(tmp_path):
    binary, held = limit_for(tmp_path, "! test -e down && sh app", "echo cost: 100")
    binary.write_text("echo cost: 99"), (tmp_path / "down").touch()
    with pytest.raises(user_build.ControlError):
        held.judge("trial", 1)


def test_a_pipeline_whose_first_command_always_fails_still_judges(tmp_path, capsys):
    binary, held = limit_for(tmp_path, "sh app | sed 's/^/cost: /'", "echo 100; exit 1")
    binary.write_text("echo 103; exit 1")
    assert held.judge("trial", 1).verdict == "exceeded"
    assert "will go unseen" in capsys.readouterr().err


def limit_for(tmp_path, command, content="100", seconds=20):
    (binary := tmp_path / "app").write_text(content)
    runner = benchmark.Benchmark(f"cd '{tmp_path}'; {command}", seconds)
    return binary, limit.Limit(runner, [str(binary)], 0.02, 1, str(tmp_path))


def test_a_cost_from_a_copy_of_the_binary_counts_once_it_has_followed_that(tmp_path):
    (image := tmp_path / "image").write_text("100")
    binary, held = limit_for(tmp_path, "echo cost: $(cat image)")
    for at, (cost, verdict) in enumerate([(100, "unknown"), (101, "met"), (103, "exceeded")]):
        binary.write_text(f"trial {at}"), image.write_text(str(cost))
        assert held.judge("trial", 1).verdict == verdict


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo no such input; false", "exited with status 1:\nno such input"),
        ("sleep 60", "ran past its deadline"),
        ("true", "runs nothing of app"),
        ("test -e once || echo cost: 1; touch once", "in some runs only"),
    ],
)
def test_a_benchmark_that_cannot_judge_is_refused(tmp_path, command, message):
    with pytest.raises(errors.Error, match=message):
        limit_for(tmp_path, command, seconds=0.5 if "sleep" in command else 20)
    assert (tmp_path / "app").read_text() == "100"


def test_the_kernel_counts_for_the_command_and_not_for_us():
    busy = benchmark.Benchmark(f"{sys.executable} -S -c 'sum(range(3_000_000))'", 60, TASK_CLOCK)
    if (run := busy.run()).instructions is None:
        pytest.skip("this kernel lets no user count")
    assert 0.3 < run.instructions / 1e9 / run.cpu_seconds < 30
    counter = counters.Counter(TASK_CLOCK)
    sum(range(100_000))
    assert counter.stop() is None
