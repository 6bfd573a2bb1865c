"""A sequence's table. The language models' tests run whole ones."""

import numpy as np
import pytest

from spinkernels.ops.arrays import spec_of
from spinkernels.ops.norms import RMS_NORM
from spinkernels.ops.plans import current_target
from spinkernels.runtime.sequence import NativeSequence, SizedStep
from spinkernels.runtime.walk import COUNTER_WORDS, STREAM_FIELDS
from spinkernels.runtime.wiring import Group, Task, Wiring

NOTHING_MOVES = np.zeros((0, 1), np.intp), np.zeros(0, np.int64)


def norm_of(x, parts=0):
    return SizedStep(RMS_NORM.planner(spec_of(x), None, 0.0), parts)


def test_one_wiring_serves_any_rows_of_its_arrays(rng):
    x, out = rng.standard_normal((2, 10, 8), np.float32)
    wiring = Wiring([Group([Task(0, [x, None], [out])])], threads=2)
    for first, rows in (0, 10), (3, 7), (2, 1):
        out.fill(0)
        shifts = [(x, first * x.strides[0])]
        NativeSequence(wiring, [norm_of(x[:rows])], current_target(), shifts).run(*NOTHING_MOVES)
        chosen = x[first : first + rows].astype(np.float64)
        expected = chosen / np.sqrt(np.mean(chosen**2, axis=1, keepdims=True))
        np.testing.assert_allclose(out[:rows], expected, rtol=1e-6)
        assert not out[rows:].any()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_work_between_breaks_is_counted_once_and_waited_for(rng, set_threads, threads):
    """Each step's rows cut across the last one's, and each share is worth several breaks."""
    x, shapes = rng.standard_normal(1 << 23, np.float32), [(2048, -1), (16, -1), (512, -1)]
    x *= np.linspace(1, 9, x.size, dtype=np.float32)
    arrays, expected = [x, *np.zeros((len(shapes), x.size), np.float32)], x.astype(np.float64)
    groups = [Group([Task(i, [arrays[i], None], [arrays[i + 1]])]) for i in range(len(shapes))]
    steps = [norm_of(x.reshape(shape)) for shape in shapes]
    set_threads(threads)
    sequence = NativeSequence(Wiring(groups, threads), steps, current_target())
    sequence.run(*NOTHING_MOVES)
    for shape in shapes:
        rows = expected.reshape(shape)
        rows /= np.sqrt(np.mean(rows**2, axis=1, keepdims=True))
    assert np.abs(arrays[-1] - expected).max() < 1e-5
    assert sequence._counters[COUNTER_WORDS] == sum(step.problem.items for step in steps)


def test_an_array_that_does_not_fit_is_refused():
    x = np.zeros((10, 8), np.float32)
    for out, shifts in (x[1:], ()), (x.astype(np.float64), ()), (x.T, ()), (x.copy(), [(x, 4)]):
        groups = [Group([Task(0, [x, None], [each])]) for each in (x.copy(), out, x.copy())]
        with pytest.raises(RuntimeError, match="does not fit"):
            NativeSequence(Wiring(groups, 1), [norm_of(x)], current_target(), shifts)


@pytest.mark.parametrize("splits_each_task", [False, True])
def test_a_waiting_thread_prefetches_its_next_share(splits_each_task):
    x, (first, second) = np.zeros((10, 8), np.float32), np.zeros((2, 30, 100), np.uint8)
    plain, *streamed = (Task(0, [x, None], [x], stream) for stream in (None, first, second))
    wiring = Wiring([Group([plain]), Group(streamed), Group([plain])], threads=2)
    steps, target = [norm_of(x, parts=3)], current_target()
    table = NativeSequence(wiring, steps, target, splits_each_task=splits_each_task)._table
    starts = wiring.fields(table)[0]["streams"]
    got = [table[start:][: 2 * len(STREAM_FIELDS)].tolist() for start in starts]
    shares, size = ([first, first[5:]], 500) if splits_each_task else ([first, second], 1000)
    expected = [word for share in shares for word in (share.ctypes.data, 3, 1000, size)]
    assert got == [expected, expected, [0] * len(expected)]
