import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compiler_opt import errors
from compiler_opt.llvm import protocol


def line(value):
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def header(*shapes, **more):
    features = [{"name": f"f{i}", "type": "int64_t", "shape": s} for i, s in enumerate(shapes)]
    return line({"features": features, **more})


def read_all(chunks):
    reader, records = protocol.Reader(), []
    for chunk in chunks:
        records += [(reader.context, raw) for raw in reader.observations(chunk)]
    reader.finish()
    return reader.header, records


@given(st.data())
def test_any_tensors_round_trip_however_the_bytes_are_split(data):
    kinds = st.tuples(
        st.sampled_from(sorted(protocol.DTYPES)), st.lists(st.integers(1, 3), max_size=3)
    )
    drawn = data.draw(st.lists(kinds, min_size=1, max_size=4))
    specs = [
        protocol.TensorSpec(f"f{i}", kind, tuple(shape)) for i, (kind, shape) in enumerate(drawn)
    ]
    size = sum(spec.nbytes for spec in specs)
    steps = data.draw(
        st.lists(st.tuples(st.text(), st.binary(min_size=size, max_size=size)), max_size=4)
    )
    stream = line({"features": [spec.to_json() for spec in specs]})
    for index, (context, raw) in enumerate(steps):
        stream += line({"context": context}) + line({"observation": index}) + raw + b"\n"
    width = data.draw(st.integers(1, 50))
    found, records = read_all(stream[at : at + width] for at in range(0, len(stream), width))
    assert list(found.features) == specs
    cuts = re.split(rb'(?={"(?:observation|context)")', stream)
    assert [raw for _, raw in records] == [raw for _, raw in steps]
    # Clang waits after each observation, so no later context comes in the same read.
    assert read_all(cuts)[1] == steps


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (header([1 << 40]), "absurd"),
        (header(*[[1 << 22]] * 9), "absurd"),
        (header([-1]), "does not describe a tensor"),
        (line({"features": 3}), "no list of features"),
        (b"{" + b" " * protocol.MAX_LINE_BYTES, "longer than"),
        (b'{"a":' * 20_000 + b"\n", "JSON line"),
        (b"\x7fELF", "JSON line"),
        (header([1]) + line({"observation": 0}) + bytes(12), "size in the header"),
        (header([1]) + line({"observation": 0}) + bytes(3), "middle of a record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_streams_are_refused_without_waiting_for_more(stream, cause):
    with pytest.raises(errors.ProtocolError, match=cause):
        read_all([stream])
