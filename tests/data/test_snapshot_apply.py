import collections
import dataclasses
import gc
import itertools
import os
import pathlib
import shutil
import sys
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler_opt import errors
from compiler_opt.data import snapshot
from compiler_opt.data.snapshot import fingerprints, manifest, options, writer
from compiler_opt.data.tf_import import tf
from tests import helpers

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", "left right")
RELEASED = pathlib.Path(__file__).parents[1] / "released/1/applied"


def flat(dataset):
    return [[t.numpy().tolist() if t.shape.rank else t.numpy() for t in parts(e)] for e in dataset]


def parts(element):
    return tf.nest.flatten(element, expand_composites=True)


def numbers(dataset):
    return [int(value) for value in dataset]


LEAVES = {
    "int64": lambda x: x,
    "bool": lambda x: x % 2 == 0,
    "half": lambda x: tf.cast(x, tf.float16) / 4,
    "matrix": lambda x: tf.fill([2, 3], tf.cast(x, tf.uint8)),
    "string": lambda x: tf.strings.as_string(x) + b"\0\xff\0",
    "vector": lambda x: tf.range(x, dtype=tf.float32),
    "ragged": lambda x: tf.ragged.range([x, 2]),
    "sparse": lambda x: tf.sparse.from_dense([x, 0]),
}
STRUCTURES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=2).map(tuple),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from("ba"), inner, min_size=1),
        st.dictionaries(st.sampled_from([10, 2, -1]), inner, min_size=1),
    ),
    max_leaves=4,
)
STEPS = {
    "filter": lambda dataset: dataset.filter(lambda x: x % 3 > 0),
    "repeat": lambda dataset: dataset.repeat(2),
    "skip": lambda dataset: dataset.skip(2),
    "shuffle": lambda dataset: dataset.shuffle(4, seed=7, reshuffle_each_iteration=False),
    "flat_map": lambda dataset: dataset.flat_map(lambda x: Dataset.range(x % 3)),
    "batch": lambda dataset: dataset.batch(2).map(tf.reduce_sum),
}


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.integers(0, 12),
    st.lists(st.sampled_from(list(STEPS)), max_size=2),
    STRUCTURES,
    st.sampled_from([None, "GZIP", "SNAPPY"]),
    st.sampled_from([1, 300, -1]),
)
def test_apply_gives_what_tensorflows_snapshot_does(count, steps, structure, compression, size):
    dataset = Dataset.range(count)
    for step in steps:
        dataset = STEPS[step](dataset)
    dataset = dataset.map(lambda x: tf.nest.map_structure(lambda leaf: LEAVES[leaf](x), structure))
    with tempfile.TemporaryDirectory() as path:
        theirs = dataset.snapshot(f"{path}/theirs", compression)
        store = snapshot.snapshot(f"{path}/ours", compression=compression, shard_size_bytes=size)
        unwritten = dataset.apply(store)
        epochs = [flat(theirs), flat(theirs)]
        assert [flat(unwritten), flat(unwritten)] == epochs
        written = dataset.apply(store)
        assert flat(written) == flat(snapshot.read(f"{path}/ours")) == epochs[1]
        for ours in (unwritten, written):
            assert ours.element_spec == theirs.element_spec
            assert repr(ours.element_spec) == repr(theirs.element_spec)  # Also the containers.
            assert ours.cardinality() == theirs.cardinality()


@pytest.mark.parametrize("mode", ["auto", "read"])
def test_the_inputs_own_containers_and_options_are_kept(tmp_path, mode):
    chosen = tf.data.Options()
    chosen.threading.private_threadpool_size = 3
    dataset = Dataset.range(5).map(lambda x: Pair({10: x, 2: tf.ragged.range([x])}, (x > 2,)))
    dataset = dataset.with_options(chosen)
    list(dataset.apply(snapshot.snapshot(tmp_path)))
    applied = dataset.apply(snapshot.snapshot(tmp_path, mode=mode))
    assert type(next(iter(applied))) is Pair
    assert flat(applied) == flat(dataset)
    assert applied.options().threading.private_threadpool_size == 3
    shares = [snapshot.read(tmp_path, share=(index, 2)) for index in range(2)]
    assert list(shares[0].element_spec.left) == [2, 10]
    assert flat(shares[0]) + flat(shares[1]) == flat(dataset)


@dataclasses.dataclass
class Masked:
    value: object

    def __tf_flatten__(self):
        return (), (self.value,)

    @classmethod
    def __tf_unflatten__(cls, _, components):
        return cls(*components)


def test_a_structure_that_tensorflow_cannot_describe_is_stored_by_its_parts(tmp_path):
    dataset = Dataset.range(3).map(Masked)
    for mode in ("auto", "read"):
        applied = dataset.apply(snapshot.snapshot(tmp_path, mode=mode))
        assert [int(element.value) for element in applied] == [0, 1, 2]


def test_an_endless_input_stays_endless(tmp_path):
    applied = Dataset.range(2).repeat().apply(snapshot.snapshot(tmp_path))
    assert applied.cardinality() == tf.data.INFINITE_CARDINALITY
    assert numbers(applied.take(3)) == [0, 1, 0]


def test_a_name_finds_data_of_another_length_and_compression(tmp_path):
    list(Dataset.range(3).apply(snapshot.snapshot(tmp_path, snapshot_name="n", compression="GZIP")))
    applied = Dataset.range(9).apply(snapshot.snapshot(tmp_path, snapshot_name="n"))
    assert (numbers(applied), len(applied)) == ([0, 1, 2], 3)


def test_a_pass_that_reads_calls_python_only_to_begin(tmp_path, monkeypatch):
    from tensorflow.python.ops import script_ops

    calls, convert = [], script_ops.FuncRegistry._convert
    counted = staticmethod(lambda *a, **k: calls.append(1) or convert(*a, **k))
    monkeypatch.setattr(script_ops.FuncRegistry, "_convert", counted)  # Each call's results.
    applied = Dataset.range(100).apply(snapshot.snapshot(tmp_path))
    assert numbers(applied) == list(range(100)) and len(calls) > 100
    calls.clear()
    assert numbers(applied) == list(range(100)) and 0 < len(calls) < 10


@pytest.mark.parametrize("doing", ["writing", "passing through", "reading"])
def test_an_iterator_is_restored_whatever_it_is_doing(tmp_path, doing):
    path, chosen = tmp_path / "data", {"snapshot_name": "n", "count_reads": True}
    applied = Dataset.range(500).apply(snapshot.snapshot(path, **chosen))
    with writer.Writer(
        str(path / "n" if doing == "passing through" else tmp_path / "other"),
        "n",
        options.Snapshot(),
    ):
        if doing == "reading":
            list(applied)
        first = iter(applied)
        taken = numbers(itertools.islice(first, 20))
    saved = tf.train.Checkpoint(position=first).save(str(tmp_path / "checkpoint"))
    assert taken + numbers(first) == list(range(500))
    assert manifest.exists(str(path / "n")) == (doing != "passing through")
    second = iter(Dataset.range(500).apply(snapshot.snapshot(path, **chosen)))
    tf.train.Checkpoint(position=second).restore(saved)
    assert taken + numbers(second) == list(range(500))


@pytest.mark.slow
def test_a_write_that_another_process_restores_stores_no_partial_pass(tmp_path):
    program = """if True:
        import os
        from compiler_opt.data import snapshot
        from compiler_opt.data.tf_import import tf
        position = iter(tf.data.Dataset.range(500).apply(snapshot.snapshot("data")))
        next(position), next(position)
        tf.train.Checkpoint(position=position).write("saved")
        os._exit(0)
    """
    helpers.run([sys.executable, "-c", program], cwd=tmp_path)
    applied = Dataset.range(500).apply(snapshot.snapshot(tmp_path / "data"))
    position = iter(applied)
    tf.train.Checkpoint(position=position).read(str(tmp_path / "saved"))
    assert numbers(position) == list(range(2, 500))
    assert not list(tmp_path.glob("data/*/manifest.json"))
    assert numbers(applied) == numbers(snapshot.read(tmp_path / "data")) == list(range(500))
    assert len(list(tmp_path.glob("data/*/run-*"))) == 1


def test_a_write_that_is_wound_back_stores_no_element_twice(tmp_path):
    applied = Dataset.range(500).apply(snapshot.snapshot(tmp_path / "data"))
    position = iter(applied)
    next(position)
    checkpoint = tf.train.Checkpoint(position=position)
    saved = checkpoint.save(str(tmp_path / "saved"))
    list(itertools.islice(position, 200))
    checkpoint.restore(saved)
    assert numbers(position) == list(range(1, 500))
    assert numbers(applied) == numbers(snapshot.read(tmp_path / "data")) == list(range(500))


@pytest.mark.parametrize("bad", [1, 3])
def test_a_pass_whose_input_failed_is_not_stored(tmp_path, bad):
    checked = Dataset.range(4, output_type=tf.float32).map(
        lambda x: x + 0 * tf.debugging.check_numerics(1 / (x - bad), "bad")
    )
    applied = checked.filter(lambda _: True).apply(snapshot.snapshot(tmp_path))
    assert len(list(applied.ignore_errors())) == 3
    assert not list(tmp_path.glob("*/manifest.json"))


def test_peeking_does_not_stop_a_write_and_leaves_no_runs_behind(tmp_path):
    applied = Dataset.range(500).apply(snapshot.snapshot(tmp_path))
    going = iter(applied)
    list(itertools.islice(going, 100))
    for _ in range(3):
        assert numbers(applied.take(1)) == [0]
    assert len(list(tmp_path.glob("*/run-*"))) == 2
    list(going)
    assert numbers(snapshot.read(tmp_path)) == list(range(500))
    assert len(list(tmp_path.glob("*/run-*"))) == 1


def test_a_dropped_dataset_gives_its_unfinished_run_up(tmp_path):
    assert numbers(Dataset.range(5).apply(snapshot.snapshot(tmp_path)).take(1)) == [0]
    gc.collect()
    assert not list(tmp_path.glob("*/run-*"))


def test_each_reading_pass_is_shuffled_anew(tmp_path):
    applied = Dataset.range(40).apply(snapshot.snapshot(tmp_path, shuffle_on_read=True))
    written, first, second = (numbers(applied) for _ in range(3))
    assert first != second and sorted(first) == sorted(second) == written


SEEDED = {
    "shuffle": lambda seed: Dataset.range(20).shuffle(20, seed),
    "in a function": lambda seed: Dataset.range(1).flat_map(
        lambda x: Dataset.range(20).shuffle(20, x + seed)
    ),
    "two swapped": lambda seed: Dataset.range(20).shuffle(20, seed).shuffle(20, 3 - seed),
}


@pytest.mark.parametrize("kind", SEEDED)
def test_another_shuffle_seed_is_another_snapshot(tmp_path, kind):
    for seed in (1, 2, 1):
        applied = SEEDED[kind](seed).apply(snapshot.snapshot(tmp_path))
        assert numbers(applied) == numbers(SEEDED[kind](seed))
    assert len(os.listdir(tmp_path)) == 2


def test_a_fingerprint_follows_the_graph_and_not_its_generated_names(tmp_path):
    def name(first=3, second=3, row=1, is_swapped=False):
        halve = tf.function(lambda x: tf.cond(x > 4, lambda: x // second, lambda: x))
        dataset = Dataset.range(9).filter(lambda x: x % first > 0).filter(lambda x: x % 3 > 0)
        dataset = dataset.map(lambda x: halve(x) - x if is_swapped else x - halve(x))
        rows = Dataset.from_tensor_slices(tf.ragged.constant([[row], []]))
        dataset = Dataset.zip(dataset.cache().shuffle(4), rows)
        return fingerprints.snapshot_name(dataset, str(tmp_path), options.Snapshot())

    assert len({name() for _ in range(6)}) == 1
    assert len({name(), name(first=2), name(second=2), name(row=2), name(is_swapped=True)}) == 5


def test_another_compression_is_another_snapshot(tmp_path):
    for compression in ("GZIP", None, "none"):
        list(Dataset.range(3).apply(snapshot.snapshot(tmp_path, compression=compression)))
    assert sorted(manifest.load(str(p)).compression for p in tmp_path.iterdir()) == ["", "GZIP"]
    assert numbers(Dataset.range(3).apply(snapshot.snapshot(tmp_path, mode="read"))) == [0, 1, 2]


@pytest.mark.parametrize("kind", ["variable", "table"])
def test_a_dataset_with_state_needs_a_name(tmp_path, kind):
    step = tf.Variable(5, dtype=tf.int64)
    pairs = tf.lookup.KeyValueTensorInitializer([0, 1], [5, 6], tf.int64, tf.int64)
    table = tf.lookup.StaticHashTable(pairs, -1)
    dataset = Dataset.range(2).map(lambda x: x + step if kind == "variable" else table.lookup(x))
    with pytest.raises(errors.SnapshotError, match="variable or a lookup table.*snapshot_name"):
        dataset.apply(snapshot.snapshot(tmp_path))
    assert numbers(dataset.apply(snapshot.snapshot(tmp_path, snapshot_name="n"))) == [5, 6]


def test_what_the_first_release_stored_is_still_read(tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    plain = Dataset.range(4).apply(snapshot.snapshot(tmp_path, compression="GZIP"))
    assert numbers(plain) == [0, 1, 2, 3]
    shuffled = Dataset.range(6).shuffle(6, seed=2)  # It was stored with seed 1.
    assert numbers(shuffled.apply(snapshot.snapshot(tmp_path, mode="read"))) == [4, 5, 1, 2, 3, 0]
    assert "does not record the seed" in capsys.readouterr().err
    assert len(os.listdir(tmp_path)) == 2
    assert numbers(shuffled.apply(snapshot.snapshot(tmp_path, compression="GZIP"))) != [
        4,
        5,
        1,
        2,
        3,
        0,
    ]


class Source:
    def __init__(self):
        self.passes = 0
        self.dataset = Dataset.from_generator(
            self._generate, output_signature=tf.TensorSpec([], tf.int32)
        )

    def _generate(self):
        self.passes += 1
        yield from [self.passes] * 3

    def through(self, path, **chosen):
        applied = self.dataset.apply(snapshot.snapshot(path, snapshot_name="n", **chosen))
        return [int(value) for value in applied]


def test_modes(tmp_path):
    source = Source()
    with pytest.raises(errors.SnapshotError, match="no finished snapshot"):
        source.through(tmp_path, mode="read")
    assert source.through(tmp_path, mode="passthrough") == [1] * 3
    assert os.listdir(tmp_path) == []
    assert source.through(tmp_path) == source.through(tmp_path) == [2] * 3
    assert (
        source.through(tmp_path, mode="write") == source.through(tmp_path, mode="read") == [3] * 3
    )


def test_a_second_epoch_reads_and_an_unfinished_pass_stores_nothing(tmp_path):
    source = Source()
    applied = source.dataset.apply(snapshot.snapshot(tmp_path, snapshot_name="n"))
    assert [int(value) for value in applied.take(1)] == [1]
    assert [int(value) for value in applied.repeat(2)] == [2] * 6


def test_auto_passes_through_a_pending_writer_until_it_expires(tmp_path):
    source = Source()
    with writer.Writer(str(tmp_path / "n"), "n", options.Snapshot()) as pending:
        assert source.through(tmp_path) == [1] * 3
        assert not manifest.exists(str(tmp_path / "n"))
        os.utime(next(tmp_path.glob("n/run-*/pending.json")), (0, 0))
        assert source.through(tmp_path) == source.through(tmp_path) == [2] * 3
        assert not pending.commit({})
    with pytest.raises(errors.Error, match="at least 1"):
        snapshot.snapshot(tmp_path, pending_snapshot_expiry_seconds=0)


def test_the_fingerprint_tells_datasets_apart_and_refuses_python_code(tmp_path):
    for count in (2, 3, 2):
        assert len(list(Dataset.range(count).apply(snapshot.snapshot(tmp_path)))) == count
    assert len(os.listdir(tmp_path)) == 2
    with pytest.raises(errors.SnapshotError, match="snapshot_name"):
        Source().dataset.apply(snapshot.snapshot(tmp_path))


def test_prefixes_and_statistics(tmp_path):
    prefixes = {"writer_path_prefix": f"{tmp_path}/", "reader_path_prefix": f"{tmp_path}/./"}
    source = Source()
    assert source.through("data", **prefixes) == source.through(
        "data", count_reads=True, **prefixes
    )
    figures = snapshot.statistics(tmp_path / "data")
    assert figures["write"]["elements"] == figures["read"]["elements"] == 3
    assert figures["read"]["bytes_per_second"] > 0
