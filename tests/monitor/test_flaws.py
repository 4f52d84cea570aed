"""Properties of the checks on values: they find what is wrong, and nothing in what is sound."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.lib.stride_tricks import as_strided
from scipy import sparse

from ipytriage.monitor.agent import holders
from ipytriage.monitor.agent.flaws import data_flaw, memory_flaw
from ipytriage.monitor.agent.holders import HOST, Census

pytestmark = pytest.mark.quick

quick = settings(max_examples=60, derandomize=True, deadline=None)
SHAPES = arrays.array_shapes(max_dims=3, max_side=5)


@quick
@given(st.data(), SHAPES, st.sampled_from(["u1", "f4", "i8"]))
def test_no_ordinary_view_has_a_flaw(data, shape, dtype):
    view = np.ones(shape, dtype)[(*np.index_exp[data.draw(arrays.basic_indices(shape))], None)].T
    views = [view, np.broadcast_to(view, (3, *view.shape)), np.frombuffer(view.tobytes(), dtype)]
    views += [
        tensor := torch.ones(shape).transpose(0, -1)[1:],
        tensor.numpy(),
        tensor.expand(2, *tensor.shape),
    ]
    assert [memory_flaw(one, None) for one in views] == [None] * len(views)


@quick
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-3, 6)), min_size=1, max_size=3), st.integers(0, 11))
def test_strides_are_flawed_just_when_an_element_lies_outside(axes, start):
    shape, steps = zip(*axes, strict=True)
    places = [start + np.dot(index, steps) for index in np.ndindex(*shape)]
    view = as_strided(np.ones(12, "f4")[start:], shape, [4 * step for step in steps])
    assert (memory_flaw(view, None) is not None) == (min(places) < 0 or max(places) >= 12)


@quick
@given(
    st.lists(st.floats(width=16), min_size=1), st.sampled_from([torch.float16, torch.bfloat16, torch.float64])
)
def test_nan_and_inf_are_found_in_every_float_type(numbers, dtype):
    tensor = torch.tensor(numbers, dtype=dtype, requires_grad=True)
    expected = "holds NaN" if tensor.isnan().any() else "holds inf" if tensor.isinf().any() else None
    assert (data_flaw(tensor, None) or [None, None])[1] == expected


@quick
@given(st.lists(st.integers(-1, 7), min_size=1, max_size=6), st.integers(1, 8))
def test_a_sparse_index_is_flawed_just_when_it_is_out_of_range(indices, length):
    parts, offsets = np.ones(len(indices)), [0, len(indices)]
    matrices = [
        sparse.csr_array((parts, indices, offsets), shape=(1, length)),
        sparse.csc_matrix((parts, indices, offsets), shape=(length, 1)),
        torch.sparse_coo_tensor([indices], parts, (length,), check_invariants=False),
        torch.sparse_csc_tensor(offsets, indices, parts, (length, 1), check_invariants=False),
    ]
    is_bad = min(indices) < 0 or max(indices) >= length
    assert [data_flaw(matrix, None) is not None for matrix in matrices] == [is_bad] * 4


@settings(quick, max_examples=20)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 3))
def test_a_buffer_is_counted_once_however_many_views_hold_it(mebibytes, views):
    blocks = [
        (np.ones if size % 2 else torch.ones)(size * 2**20 // (8 if size % 2 else 4)) for size in mebibytes
    ]
    namespace = {"views": [block[n:] for block in blocks for n in range(views)], "again": list(blocks)}
    (holder,) = Census([], namespace, HOST).holders()
    assert (holder.name, holder.size // 2**20, holder.largest) == (
        "views",
        sum(mebibytes),
        max(mebibytes) * 2**20,
    )


@settings(quick, max_examples=8)
@given(st.integers(100, 700), st.integers(100, 700), st.sampled_from(["dict", "list", "records"]))
def test_a_count_that_runs_out_of_time_is_still_about_right(rows, columns, shape):
    table = [[f"{row:060}{column:060}" for column in range(columns)] for row in range(rows)]
    shapes = {"dict": dict(enumerate(table)), "list": table, "records": [{"row": row} for row in table]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holders, "_SECONDS", 0)
        sizes = Census([], {"table": shapes[shape]}, HOST).sizes()
    exact = sum(sys.getsizeof(row) + sum(map(sys.getsizeof, row)) for row in table)
    assert sizes["table"] == pytest.approx(exact, rel=0.2)
