"""One of two ranks that check every case on DTensors: sharded_rank.py RANK STORE_FILE."""

import sys

import torch
import torch.distributed as dist

import spinkernels as sk
import spinkernels.torch as skt
from tests.torch.cases import CASES, randn


def same(sharded, expected):
    pairs = zip(
        *(y if isinstance(y, tuple | list) else [y] for y in (sharded, expected)), strict=True
    )
    for got, wanted in pairs:
        torch.testing.assert_close(got.full_tensor(), wanted)


def loss(outputs):
    return sum(y.square().sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]))


def main():
    # After spinkernels.torch, which has to notice.
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def spread(x, placement):
        return distribute_tensor(x.detach(), mesh, [placement], src_data_rank=None)

    for name, case in CASES.items():
        inputs = case.inputs(requires_grad=True)
        expected = case.ours(*inputs)
        gradients = torch.autograd.grad(loss(expected), inputs)
        for placement in (Shard(0), Shard(inputs[0].ndim - 1)):
            print(name, placement)
            places = [placement] * case.batched + [Replicate()] * (len(inputs) - case.batched)
            sharded = [spread(*pair).requires_grad_() for pair in zip(inputs, places, strict=True)]
            got = case.ours(*sharded)
            same(got, expected)
            same(torch.autograd.grad(loss(got), sharded), gradients)

    # Three rows do not divide evenly, and one leaves a rank with none.
    for x in (randn(3, 64, dtype=torch.float32), randn(1, 64, dtype=torch.float32)):
        rows, norm = spread(x, Shard(0)), skt.RMSNorm(64)
        with torch.inference_mode():
            assert norm(rows).placements == (Shard(0),)
            same(norm(rows), torch.nn.functional.rms_norm(x, [64]))
        assert sk.t_copy(rows).placements == (Shard(1),)
        same(sk.dequantize(sk.quantize(rows, 4)), sk.dequantize(sk.quantize(x, 4)))
        same(*(sk.hadamard_int16((y * 99).short()).int() for y in (rows, x)))
        step = sk.fuse(sk.Hadamard(), sk.Quantize())
        same(step(rows).values, step(x).values)
        weight = sk.quantize_weight(randn(5, 64).numpy())
        same(sk.linear(rows, weight), sk.linear(x, weight))
    columns = spread(x, Shard(1))
    assert sk.swiglu(columns, columns).placements == (Shard(1),)
    same(sk.swiglu(x, columns), sk.swiglu(x, x))
    same(sk.rms_norm(type(rows).from_local(x, mesh, [Partial()])), sk.rms_norm(2 * x))
    same(torch.ops.spinkernels.hadamard.out(rows, out=torch.empty_like(rows)), sk.hadamard(x))


if __name__ == "__main__":
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
    main()
    dist.destroy_process_group()
