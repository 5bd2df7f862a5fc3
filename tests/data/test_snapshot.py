import collections
import json
import pathlib
import random
import subprocess
import sys
import tempfile

import gin
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compiler_opt import errors
from compiler_opt.data import snapshot
from compiler_opt.data.snapshot import exchange, manifest, options, records, writer
from compiler_opt.data.tf_import import tf
from tests import helpers

COMPRESSIONS = [None, "GZIP", "SNAPPY"]
VALUES = [random.Random(index).randbytes(200) for index in range(40)]


def write(path, values=VALUES, **chosen):
    with writer.Writer(str(path), "id", options.Snapshot(**chosen)) as run:
        for value in values:
            run.add(value)
        assert run.commit({})
    return sorted(pathlib.Path(path).glob("*/*.shard/*"))


def read(path, **chosen):
    return list(snapshot.read(path, **chosen).as_numpy_iterator())


@given(
    st.lists(st.binary(max_size=300), max_size=20),
    st.sampled_from(COMPRESSIONS),
    st.integers(1, 2000),
    st.integers(1, 4),
)
def test_what_is_written_is_read_whole_and_in_disjoint_shares(values, compression, size, readers):
    with tempfile.TemporaryDirectory() as path:
        write(
            path, values, compression=compression, shard_size_bytes=size, num_writer_threads=readers
        )
        assert read(path) == values
        parts = [read(path, share=(index, readers)) for index in range(readers)]
        assert sorted(sum(parts, [])) == sorted(values)
        assert sum(map(bool, parts)) == min(readers, len(values))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_bare_dataset_load_reads_it_large_elements_too(tmp_path, compression):
    values = [*VALUES, random.Random(0).randbytes(700_000), bytes(900_000)]
    write(tmp_path, values, compression=compression, shard_size_bytes=3000)
    loaded = tf.data.Dataset.load(str(tmp_path), compression=compression)
    assert sorted(loaded.as_numpy_iterator()) == sorted(values)


def test_shards_are_cut_by_their_size_on_disk(tmp_path):
    shards = write(tmp_path, [bytes(1000)] * 300, compression="GZIP", shard_size_bytes=4000)
    assert all(3800 < shard.stat().st_size <= 4000 for shard in shards[:-1])
    assert 1 < len(shards) < 10


def flip_bit(data):
    return data[:60] + bytes([data[60] ^ 1]) + data[61:]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("fault", ["missing", "empty", "cut", "cut between records", "flipped bit"])
def test_a_damaged_shard_is_named(tmp_path, compression, fault):
    shard = write(tmp_path, compression=compression, shard_size_bytes=3000)[1]
    boundary = next(
        b.offset for b in manifest.load(str(tmp_path)).blocks() if b.shard == 1 and b.offset
    )
    data = shard.read_bytes()
    shard.unlink()
    damaged = {
        "empty": b"",
        "cut": data[:-7],
        "cut between records": data[:boundary],
        "flipped bit": flip_bit(data),
    }
    if fault in damaged:
        shard.write_bytes(damaged[fault])
    with pytest.raises(errors.SnapshotError, match=str(shard)):
        read(tmp_path)
    assert str(shard) in helpers.error_of("snapshot", "verify", tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:50], "not valid JSON"),
        (lambda text: text.replace('"elements": 40', '"elements": 39'), "checksum"),
        (lambda text: "[]", "no format_version"),
        (lambda text: json.dumps({**json.loads(text), "format_version": 2}), "Upgrade"),
    ],
)
def test_a_damaged_or_newer_manifest_is_named(tmp_path, change, cause):
    write(tmp_path)
    path = tmp_path / manifest.NAME
    path.write_text(change(path.read_text()))
    with pytest.raises(errors.SnapshotError, match=f"{path}.*{cause}"):
        read(tmp_path)
    assert cause in helpers.error_of("snapshot", "verify", tmp_path)


@pytest.mark.parametrize("size", [3000, 20_000])
def test_a_reader_does_not_touch_the_others_data(tmp_path, size):
    shard = write(tmp_path, shard_size_bytes=size, compression=None)[0]
    expected = [read(tmp_path, share=(index, 3)) for index in range(3)]
    shard.write_bytes(flip_bit(shard.read_bytes()))
    last = next(index for index in (2, 1) if VALUES[0] not in expected[index])
    assert read(tmp_path, share=(last, 3)) == expected[last] != []


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"share": (1, 9)},
        {"count_reads": True},
        {"shuffle_on_read": True, "seed": 1, "num_reader_threads": 2, "reader_buffer_size": 4},
    ],
)
def test_a_readers_position_is_restored_exactly(tmp_path, compression, chosen):
    path = tmp_path / "snapshot"
    write(path, compression=compression, shard_size_bytes=3000)
    first, expected = iter(snapshot.read(path, **chosen)), read(path, **chosen)
    taken = [next(first).numpy() for _ in range(len(expected) // 2)]
    saved = tf.train.Checkpoint(position=first).save(str(tmp_path / "checkpoint"))
    second = iter(snapshot.read(path, **chosen))
    tf.train.Checkpoint(position=second).restore(saved)
    assert taken + [value.numpy() for value in second] == expected


def test_shuffling_follows_both_seeds_and_gin(tmp_path):
    write(tmp_path)
    gin.parse_config(["Snapshot.shuffle_on_read = True", "Snapshot.seed = 1"])
    assert read(tmp_path) == read(tmp_path) != read(tmp_path, seed2=5)
    assert sorted(read(tmp_path)) == sorted(VALUES)


def test_element_types_are_checked(tmp_path):
    write(tmp_path)
    with pytest.raises(errors.SnapshotError, match="string.*int64.*was expected"):
        snapshot.read(tmp_path, element_spec=tf.TensorSpec([], tf.int64))


@pytest.mark.slow
def test_a_reader_survives_an_overwrite_by_another_process(tmp_path):
    path = tmp_path / "snapshot"
    write(path, shard_size_bytes=500)
    reader = iter(snapshot.read(path))
    first = next(reader).numpy()
    (tmp_path / "new").write_bytes(records.frame(b"new"))
    helpers.tool("snapshot", "import", tmp_path / "new", output_path=path)
    assert [first] + [value.numpy() for value in reader] == VALUES
    assert read(path) == [b"new"]


def test_a_writer_killed_at_any_file_operation_leaves_a_whole_snapshot(tmp_path):
    program = """if True:
        import itertools, os, sys
        from compiler_opt.data.snapshot import options, writer
        count, path = itertools.count(), sys.argv[1]
        def hook(event, arguments):
            if event.startswith(("os.", "open", "shutil")) and next(count) == int(sys.argv[2]):
                os.kill(os.getpid(), 9)
        chosen = options.Snapshot(shard_size_bytes=1)
        def attempt():
            with writer.Writer(path, "new", chosen) as run:
                run.add(b"a"), run.add(b"b"), run.commit({})
        for point in itertools.count():
            sys.argv[2:] = [point]
            print(flush=True), sys.stdin.readline()
            if not (child := os.fork()):
                sys.addaudithook(hook), attempt(), os._exit(0)
            if not os.waitpid(child, 0)[1]:
                break
    """
    seen = collections.Counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as child:
        while child.stdout.readline():
            if manifest.exists(str(tmp_path)):
                seen[tuple(helpers.stored_tensors(tmp_path))] += 1
            write(tmp_path, [b"old"])
            assert len(list(tmp_path.glob("run-*"))) == 1
            child.stdin.write(b"\n")
    assert set(seen) == {tuple(helpers.as_tensors(v)) for v in ([b"old"], [b"a", b"b"])}
    assert seen.total() > 30


@pytest.mark.parametrize("threads", [1, 2])
def test_two_zero_seeds_give_each_iterator_a_new_order(tmp_path, threads):
    write(tmp_path, shard_size_bytes=3000)
    tf.random.set_seed(1)
    try:
        shuffled = snapshot.read(tmp_path, shuffle_on_read=True, num_reader_threads=threads)
        first, second = (list(shuffled.as_numpy_iterator()) for _ in range(2))
    finally:
        tf.random.set_seed(None)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(VALUES)


@pytest.mark.parametrize(
    "name",
    "shard_size_bytes num_reader_threads reader_buffer_size num_writer_threads writer_buffer_size "
    "pending_snapshot_expiry_seconds".split(),
)
def test_minus_one_means_the_default(name):
    assert options.Snapshot(**{name: -1}) == options.Snapshot()
    for wrong in (0, -2):
        with pytest.raises(errors.Error, match=f"{name} is {wrong}"):
            options.Snapshot(**{name: wrong})
    assert options.Snapshot(seed=-1).seed == -1


@pytest.mark.parametrize(("prefix", "path"), [("/a", "b"), ("/a/", "b"), ("/a", "/b")])
def test_a_prefix_is_joined_as_a_path(prefix, path):
    chosen = options.Snapshot(reader_path_prefix=prefix, writer_path_prefix=prefix)
    assert chosen.reader_path(path) == chosen.writer_path(path) == "/a/b"


def test_a_snapshot_whose_prefix_was_joined_without_a_slash_is_still_found(tmp_path):
    write(tmp_path / "olddata")
    assert read("data", reader_path_prefix=f"{tmp_path}/old") == VALUES


def test_read_statistics_are_for_the_latest_pass(tmp_path):
    (shard,) = write(tmp_path)
    counted = snapshot.read(tmp_path, count_reads=True)
    for dataset, elements in ((counted, 40), (counted.repeat(2), 40), (counted.take(10), 10)):
        list(dataset)
        figures = snapshot.statistics(tmp_path)["read"]
        assert figures["elements"] == elements
        assert figures["bytes"] == shard.stat().st_size * elements // 40


def test_import_skips_empty_records(tmp_path):
    trace = tf.train.SequenceExample()
    trace.context.feature["module_name"].bytes_list.value.append(b"a.o")
    no_lists = trace.SerializeToString()
    steps = trace.feature_lists.feature_list["callee_users"].feature
    trace.feature_lists.feature_list["reward"].SetInParent()
    no_steps = trace.SerializeToString()
    steps.add().int64_list.value.append(3)
    whole, file = trace.SerializeToString(), tmp_path / "traces.tfrecord"
    file.write_bytes(b"".join(map(records.frame, [b"", no_lists, whole, no_steps, b"", whole])))
    assert exchange.import_(str(file), str(tmp_path / "a"), options.Snapshot()) == 2
    assert read(tmp_path / "a") == [whole] * 2
    (feature,) = manifest.load(str(tmp_path / "a")).metadata["features"]
    assert feature["name"] == "callee_users"
    file.write_bytes(records.frame(b""))
    with pytest.raises(errors.SnapshotError, match="only empty records"):
        exchange.import_(str(file), str(tmp_path / "b"), options.Snapshot())


def test_export_and_import_round_trip_through_tfrecord(tmp_path):
    write(tmp_path / "a")
    file = tmp_path / "traces.tfrecord"
    exchange.export(str(tmp_path / "a"), str(file), options.Snapshot())
    assert list(tf.data.TFRecordDataset(str(file)).as_numpy_iterator()) == VALUES
    exchange.import_(str(file), str(tmp_path / "b"), options.Snapshot())
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(errors.SnapshotError, match="traces.tfrecord is damaged"):
        exchange.import_(str(file), str(tmp_path / "b"), options.Snapshot())
    assert read(tmp_path / "b") == VALUES


@pytest.mark.parametrize("compression", ["", "GZIP", "SNAPPY"])
def test_the_legacy_ops_directories_import(tmp_path, compression):
    dataset, legacy = tf.data.Dataset.from_tensor_slices(VALUES), str(tmp_path / "legacy")
    variant = tf.raw_ops.SnapshotDataset(
        input_dataset=dataset._variant_tensor,
        path=legacy,
        compression=compression,
        shard_size_bytes=2000,
        **dataset._flat_structure,
    )
    list(tf.data.experimental.from_variant(variant, dataset.element_spec))
    exchange.import_(legacy, str(tmp_path / "new"), options.Snapshot())
    assert read(tmp_path / "new") == VALUES
