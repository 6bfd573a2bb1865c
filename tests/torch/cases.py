"""The table of cases, on tensors."""

from functools import partial

import torch
from torch.nn import functional as F

import spinkernels as sk
from spinkernels.ops import declarations
from spinkernels.torch.chains import describe
from tests import cases

OPS = torch.ops.spinkernels


def randn(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def matrix(n, convention="default"):
    return torch.from_numpy(sk.hadamard_matrix(n, convention=convention).astype("float64"))


SIGNS = torch.from_numpy(cases.SIGNS).float()
BASE = torch.from_numpy(cases.BASE)


def _as_tensors(keywords, dtype):
    return {
        name: torch.from_numpy(value).to(dtype) if hasattr(value, "dtype") else value
        for name, value in keywords.items()
    }


class TensorCase:
    """A single op's weight and bias become inputs, so that they get gradients too."""

    def __init__(self, case):
        keywords = _as_tensors(case.keywords, torch.float32)
        learned = [] if case.is_chain else [n for n in ("weight", "bias") if n in keywords]
        if "bias" in keywords:
            # A pipeline takes arrays beside tensors.
            keywords["bias"] = keywords["bias"].numpy()
        function = case._replace(keywords=keywords).function()
        self.expected = partial(case.aten, F)
        #: How many of the inputs have the batch as their first axis.
        self.batched = count = case.input_count
        self.shapes = [case.shape] * self.batched + [keywords[n].shape for n in learned]

        def ours(*inputs):
            rows, parameters = inputs[:count], inputs[count:]
            return function(*rows, **dict(zip(learned, parameters, strict=True)))

        self.ours = ours

    def inputs(self, dtype=torch.float64, batch=None, requires_grad=False):
        shapes = [
            (batch, *shape[1:]) if batch and i < self.batched else shape
            for i, shape in enumerate(self.shapes)
        ]
        tensors = [randn(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
        return tuple(x.requires_grad_(requires_grad) for x in tensors)


CASES = {name: TensorCase(case) for name, case in cases.CASES.items() if case.aten}


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_matches(got, case, inputs):
    """To the default tolerance of `assert_close` for the inputs' dtype."""
    expected = case.expected(*(x.detach().double() for x in inputs))
    torch.testing.assert_close(leaves(got), [y.to(inputs[0].dtype) for y in leaves(expected)])


def _operator_sample(case, dtype):
    op = declarations.OPS[case.op]
    inputs = [torch.from_numpy(x) for x in case.inputs()]
    keywords = op.defaults | {"normalized_shape": case.shape[-1:]}
    keywords |= _as_tensors(case.keywords, torch.float32)
    rows = (x.to(dtype) if x.is_floating_point() else x for x in inputs)
    return (*rows, *(keywords[name] for name in op.keywords))


def operator_samples(dtype=torch.float32):
    """Arguments for every operator, by its name. An op's come from its last case."""
    samples = {c.op: _operator_sample(c, dtype) for c in cases.CASES.values() if not c.is_chain}
    x, up, weight = randn(3, 24, dtype=dtype), randn(3, 24, dtype=dtype, seed=1), randn(24).float()
    q = sk.quantize(x, 4, group=8)
    quantizing = sk.fuse(sk.GeGLU(), sk.Hadamard(), sk.Quantize(bits=4, group=8))
    w = sk.quantize_weight(randn(19, 24))
    packed = [*map(torch.tensor, w.packed), torch.tensor(w.signs)]
    return samples | {
        "hadamard_transposed": samples["hadamard"],
        # The table has no options that change the result's type.
        "glu": (x, -1, torch.float64),
        "quantize": (x, 4, 8),
        "dequantize": (q.values, q.scales, 4, 8, dtype),
        "fused": (x, up, [weight], describe(cases.CASES["fused mlp"].function())),
        "fused_quantize": (x, up, [], describe(quantizing)),
        "linear": (x, *packed, randn(19).float(), 4, 24, w.basis.block),
    }
