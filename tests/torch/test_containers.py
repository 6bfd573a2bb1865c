"""Tensors and results inside torch's own containers: shards, batches and saved files."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import spinkernels as sk
from tests.support import ROOT, run_python
from tests.torch.cases import randn


def test_every_operator_on_shards(tmp_path):
    def start(rank):
        command = [sys.executable, "-m", "tests.torch.sharded_rank", rank, tmp_path / "store"]
        with (tmp_path / rank).open("w") as log:
            env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
            return subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)

    ranks = {rank: start(rank) for rank in "01"}
    try:
        for rank, process in ranks.items():
            assert process.wait(300) == 0, (tmp_path / rank).read_text()[-4000:]
    finally:
        for process in ranks.values():
            process.kill()


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize("items", [lambda q: q, list])
def test_a_data_loader_batches_quantised_rows(convert, items):
    q = sk.quantize(convert(randn(5, 16)), 4, group=8)
    batches = list(DataLoader(items(q), batch_size=2))
    assert [batch.shape for batch in batches] == [(2, 16), (2, 16), (1, 16)]
    assert torch.equal(
        torch.cat(list(map(sk.dequantize, batches))), torch.as_tensor(sk.dequantize(q))
    )


def test_a_batch_has_one_format():
    with pytest.raises(ValueError, match="one .bits, group."):  # noqa: RUF043
        list(DataLoader([sk.quantize(randn(8)), sk.quantize(randn(8), group=8)], batch_size=2))


def test_torch_load_reads_it_even_if_torch_is_imported_later(tmp_path):
    q, path = sk.quantize(randn(2, 8), 4, group=4), tmp_path / "q.pt"
    torch.save({"w": q}, path)
    assert torch.equal(sk.dequantize(torch.load(path)["w"]), sk.dequantize(q))
    printed = run_python(f"""
        import spinkernels
        import torch
        q = torch.load({str(path)!r})["w"]
        print(torch.utils.data.default_collate([q[1]]).values.tolist())
    """)
    assert printed.strip() == str(q.values[1:].tolist())
