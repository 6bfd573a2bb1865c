"""Against ExecuTorch itself, where it is sound. Its libraries load in a process of their own."""

from tests.support import run_python


def test_all_four_float_kernels_match_the_wheel():
    output = run_python(
        """
        import numpy as np, torch
        import spinkernels as sk
        from benchmarks.peers import executorch_hadamard, executorch_program

        rng, checked = np.random.default_rng(0), 0
        for n in [2**k for k in range(1, 15)] + [28 * 2**k for k in range(10)]:
            for dtype, bound in (np.float32, 5e-7), (np.float64, 3e-15):
                x = rng.standard_normal((3, n)).astype(dtype)
                expected = executorch_hadamard()(torch.from_numpy(x)).numpy()
                error = sk.hadamard(x, convention="executorch") - expected
                assert np.linalg.norm(error) <= bound * np.linalg.norm(expected), (n, dtype)
                checked += 1

        x = rng.standard_normal((5, 96), np.float32)
        for ours, theirs in [
            (sk.glu, torch.nn.functional.glu),
            (sk.t_copy, lambda t: torch.transpose_copy(t, 0, 1)),
            (sk.layer_norm, lambda t: torch.native_layer_norm(t, [96], None, None, 1e-5)[0]),
        ]:
            program = executorch_program(theirs, torch.from_numpy(x))
            np.testing.assert_allclose(ours(x), program().numpy(), atol=2e-6)
            checked += 1
        print(checked)
        """,
        timeout=600,
    )
    assert output.split()[-1] == "51"
