import pytest

from spinkernels.simd.elements import F32, I32
from spinkernels.simd.program import Program
from spinkernels.simd.target import NEON
from spinkernels.simd.values import constant


def test_python_cannot_branch_on_a_symbolic_value():
    with Program(NEON).function("f", None, []), pytest.raises(TypeError, match="use `when`"):
        bool(constant(1, F32) == 1)


def test_types_do_not_mix_silently():
    with Program(NEON).function("f", None, []), pytest.raises(TypeError, match="cannot combine"):
        constant(1, F32) + constant(1, I32)
