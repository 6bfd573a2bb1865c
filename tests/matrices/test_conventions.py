import hashlib

import numpy as np
import pytest
import torch
from torchao.prototype.spinquant.hadamard_utils import get_hadK

import spinkernels as sk
from spinkernels.matrices import conventions

# Users' stored data depends on these. They never change.
CHECKSUMS = {
    "default": "02cad8cb565c88594d7d2161863d9964be706786e01f2a2a4aa37b7987567f18",
    "executorch": "fa500b2f87799be6cc8671302e5b2ee52a38d4ffe2b9f6a6c8f1a22356060c68",
    "spinquant": "b399b0b98d0127cb721a99749a9053bf038af3c917d5da89781f2bf4ae95afbd",
}


@pytest.mark.parametrize("convention", CHECKSUMS)
def test_every_matrix_is_hadamard_and_frozen(convention):
    checksum = hashlib.sha256()
    for n in range(1, 1025):
        if conventions.find_base(n, convention):
            matrix = sk.hadamard_matrix(n, convention=convention)
            assert matrix.dtype == np.int8
            np.testing.assert_array_equal(np.float32(matrix) @ np.float32(matrix.T), n * np.eye(n))
            checksum.update(matrix.tobytes())
    assert checksum.hexdigest() == CHECKSUMS[convention]


@pytest.mark.parametrize("order", [12, 20, 28, 36, 40, 44, 52, 60, 108, 140, 156, 172])
def test_spinquant_matches_torchao(rng, order):
    for n in (order, 16 * order):
        table, chosen = get_hadK(n)
        base = conventions.find_base(n, "spinquant")
        assert base.order == chosen
        np.testing.assert_array_equal(base.matrix(), table.to(torch.int8).numpy())
    x = rng.standard_normal(n)
    expected = np.kron(table.numpy(), sk.hadamard_matrix(n // chosen)) @ x / np.sqrt(n)
    np.testing.assert_allclose(sk.hadamard(x, convention="spinquant"), expected, atol=1e-13)


@pytest.mark.parametrize("convention", CHECKSUMS)
def test_the_suggestions_for_an_unsupported_length(convention):
    supported = [n for n in range(1, 2049) if conventions.find_base(n, convention)]
    for n in range(1, 1100):
        assert conventions.next_length(n, convention) == min(s for s in supported if s > n)
        assert conventions.largest_block(n, convention) == max(s for s in supported if n % s == 0)


def test_a_returned_matrix_is_the_callers_to_change():
    sk.hadamard_matrix(12)[:] = 0
    assert sk.hadamard_matrix(12).all()
