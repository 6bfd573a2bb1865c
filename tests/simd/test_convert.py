"""Conversions, through a kernel that only loads and stores."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from spinkernels.ops.arrays import spec_of
from spinkernels.ops.plans import plan_for
from spinkernels.ops.rows import Step, rows_problem
from spinkernels.simd.rows import Span, vectors
from tests.support import HALVES, wide

pytestmark = [pytest.mark.usefixtures("every_width"), pytest.mark.parametrize("half", HALVES)]


@dataclass(frozen=True)
class Identity:
    paired: bool

    def emit(self, scope, inputs, out):
        for i in vectors(inputs[0], out):
            span = Span(i.start, i.width, i.mask, self.paired and i.mask is None)
            out[span] = inputs[0][span]


def convert(x, dtype, paired=False):
    out = np.empty(x.shape, dtype)
    steps = [Step(Identity(paired))]
    problem = rows_problem(steps, [spec_of(x)], spec_of(out), rows=1, length=x.size, batch_axes=[])
    assert plan_for(problem).run(x, out)
    return out


@pytest.mark.parametrize("paired", [False, True])
def test_widening_every_value(half, paired):
    x = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(convert(x, np.float32, paired), x.astype(np.float32))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_narrowing_rounds_once_to_even_at_every_boundary(half, source, paired):
    infinity = int(np.array(np.inf, half).view(np.uint16))
    codes = np.arange(infinity, dtype=np.uint16)
    values = wide(codes.view(half))
    above = np.append(values[1:], 2.0 ** ml_dtypes.finfo(half).maxexp)
    ties = ((values + above) / 2).astype(source)
    for x, expected in [
        (values.astype(source), codes),
        (np.nextafter(ties, 0), codes),
        (ties, codes + codes % 2),
        (np.nextafter(ties, np.inf), codes + 1),
    ]:
        np.testing.assert_array_equal(convert(x, half, paired).view(np.uint16), expected)
        np.testing.assert_array_equal(convert(-x, half, paired).view(np.uint16), expected | 0x8000)


@pytest.mark.parametrize("paired", [False, True])
def test_narrowing_keeps_nan_and_infinity(half, paired):
    nans = np.tile(np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FC00000]), 40)
    assert np.isnan(wide(convert(nans.view(np.float32), half, paired))).all()
    assert (wide(convert(np.full(99, -np.inf, np.float32), half, paired)) == -np.inf).all()
