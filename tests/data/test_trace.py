import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from compiler_opt.data import trace
from compiler_opt.data.tf_import import tf
from tests import helpers

SHAPES = st.tuples(st.integers(0, 5), st.sampled_from([1, 2, 13, 140]))
FLOATS = arrays.arrays("f4", SHAPES, elements=st.floats(width=32, allow_nan=False))
INTEGERS = arrays.arrays(st.sampled_from(["i8", "i4", "u1"]), SHAPES)


@given(
    st.dictionaries(st.text(min_size=1), FLOATS | INTEGERS),
    st.binary(),
    st.integers(-(2**63), 2**63 - 1),
)
def test_tensorflow_parses_what_was_encoded(lists, name, size):
    example = tf.train.SequenceExample.FromString(trace.encode(lists, {"name": name, "size": size}))
    assert example.context.feature["name"].bytes_list.value == [name]
    assert example.context.feature["size"].int64_list.value == [size]
    assert set(example.feature_lists.feature_list) == set(lists)
    for key, values in lists.items():
        assert len(example.feature_lists.feature_list[key].feature) == len(values)
        assert helpers.column(example, key) == values.ravel().tolist()


def test_the_parsing_op_reads_it_too():
    encoded = trace.encode({"cost": np.array([-1, 300])}, {})
    spec = {"cost": tf.io.FixedLenSequenceFeature([], tf.int64)}
    assert tf.io.parse_single_sequence_example(encoded, None, spec)[1]["cost"].numpy().tolist() == [
        -1,
        300,
    ]


@given(st.data(), INTEGERS | FLOATS)
def test_parts_are_encoded_as_they_would_be_alone(data, values):
    rows = data.draw(st.lists(st.sampled_from(range(len(values))))) if len(values) else []
    alone = trace.encode({"list": values[rows]}, {"n": 1})
    assert trace.encode_parts({"list": values}, [(rows, {"n": 1})]) == [alone]


@pytest.mark.parametrize("width", [1, 119, 120, 124])
@pytest.mark.parametrize("value", [127, 128])
def test_a_value_or_a_row_at_the_edge_of_one_byte_is_encoded_whole(value, width):
    encoded = trace.encode({"cost": np.full((2, width), value)}, {})
    example = tf.train.SequenceExample.FromString(encoded)
    assert helpers.column(example, "cost") == [value] * 2 * width
