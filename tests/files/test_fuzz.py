"""Damaged files are read as their format's own library reads them, or refused in one line.

`pytest -m slow -s` prints the counts.
"""

import io
import json
import random
import re
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save, save_file

from spinkernels.files import formats, text
from tests.files.commands import attempt, run
from tests.files.test_text import SAME_MATRIX

X = np.arange(8, dtype=np.float32).reshape(2, 4)
TOKENS = [
    *(bytes([mark]) for mark in b"\0\xff\n\t,;.-\"'()[]{}:e0 #"),
    *b"-1 1e9 true null [] {} \\ud800 ../ 99999999999999999999 O V0 F4".split(),
]


def rounds(slow):
    return pytest.mark.parametrize("count", [100, pytest.param(slow, marks=pytest.mark.slow)])


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, token = chance.randrange(len(data) + 1), chance.choice(TOKENS)
        match chance.randrange(5):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                data[at : at + len(token)] = token
            case 2:
                data[at:at] = token
            case 3:
                del data[at : at + chance.choice([1, 4, len(data)])]
            case 4 if words := list(re.finditer(rb"\w+", data)):
                data[slice(*chance.choice(words).span())] = token
    return bytes(data)


def saved(writer, *arguments, **keywords):
    buffer = io.BytesIO()
    writer(buffer, *arguments, **keywords)
    return buffer.getvalue()


def damaged_npy(chance):
    return mutated(saved(np.save, chance.choice([X, X.T, X.astype(">i2")])), chance)


def damaged_npz(chance):
    writer = chance.choice([np.savez, np.savez_compressed])
    return mutated(saved(writer, a=X, b=X.T), chance)


def damaged_safetensors(chance):
    data = save({"a": X, "b": X.astype(np.int8)}, {"key": "value"})
    if chance.random() < 0.3:
        return mutated(data, chance)
    # With the right length, the damage gets past the first check.
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutated(data[8:end], chance)
    return len(header).to_bytes(8, "little") + header + data[end:]


def as_the_library_reads(path):
    if path.suffix == ".safetensors":
        found = safetensors.deserialize(path.read_bytes())
        return {name: (tuple(t["shape"]), bytes(t["data"])) for name, t in found}
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        loaded = np.load(file)
        arrays = {"x": loaded} if path.suffix == ".npy" else dict(loaded)
    return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


@rounds(slow=30_000)
@pytest.mark.parametrize("damage", [damaged_npy, damaged_npz, damaged_safetensors])
def test_binary_format(damage, count):
    chance, outcomes = random.Random(0), Counter()
    path = Path("x." + damage.__name__.removeprefix("damaged_"))
    for _ in range(count):
        path.write_bytes(damage(chance))
        with ExitStack() as files:
            try:
                tensors = formats.open_source(path, files).shards[path.name].tensors
            except (ValueError, OSError) as error:
                outcomes["refused" if str(error).startswith(f"{path}: ") else "unnamed"] += 1
                continue
            ours = {name: (t.shape, t.read().tobytes()) for name, t in tensors.items()}
        assert ours == as_the_library_reads(path), path.read_bytes()
        outcomes["read"] += 1
    print(path, dict(outcomes))
    assert outcomes.keys() == {"read", "refused"}


def parsed(data, suffix):
    return text.read(io.BytesIO(data), suffix, text.Dialect(), [].append).read()


@rounds(slow=100_000)
def test_damaged_text(count):
    chance, outcomes = random.Random(0), Counter()
    for _ in range(count):
        name, sample = chance.choice(list(SAME_MATRIX.items()))
        data = mutated(sample.encode() if isinstance(sample, str) else sample, chance)
        try:
            matrix = parsed(data, Path(name).suffix)
        except ValueError as error:
            outcomes[
                "refused" if re.search("line|numbers|text|decode", str(error)) else str(error)
            ] += 1
        else:
            assert (matrix.ndim, matrix.dtype, matrix.size > 0) == (2, np.float64, True), data
            outcomes["read"] += 1
    print("damaged text", dict(outcomes))
    assert outcomes.keys() == {"read", "refused"}


@rounds(slow=50_000)
def test_text_in_any_dialect_is_right_or_called_ambiguous(count):
    chance, outcomes = random.Random(0), Counter()
    for _ in range(count):
        delimiter, decimal = chance.choice([",.", ";.", ";,", "\t.", "\t,", " .", " ,"])
        # One column with decimal commas, in a .csv file, is two columns of integers.
        width, form = chance.randint(2, 4), chance.choice(["{:.0f}", "{:.1f}", "{:.3f}", "{:.2e}"])
        cells = [
            [form.format(chance.gauss() * 10 ** chance.randint(0, 4)) for _ in range(width)]
            for _ in range(chance.randint(1, 4))
        ]
        lines = [delimiter.join(row).replace(".", decimal) for row in cells]
        headings = ["", "My weights", "# note", delimiter.join("abcd"[:width])]
        lines = [line for line in headings if chance.random() < 0.3] + lines
        data = chance.choice(["\n", "\r\n", "\n\n"]).join(lines)
        data = data.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
        try:
            matrix = parsed(data, chance.choice(list(text.SUFFIXES)))
        except ValueError as error:
            outcomes["ambiguous" if "pass --" in str(error) else f"{data}: {error}"] += 1
        else:
            assert matrix.tolist() == [list(map(float, row)) for row in cells], data
            outcomes["read"] += 1
    print("text dialects", dict(outcomes))
    assert outcomes.keys() <= {"read", "ambiguous"}
    assert outcomes["read"] > 0.9 * count


@rounds(slow=5_000)
def test_index_and_quantised_record_through_the_command(count):
    chance, outcomes = random.Random(0), Counter()
    np.save("w.npy", X)
    run("quantize", "w.npy", "q.safetensors", "--bits", 4, "--group", 2)
    with safetensors.safe_open("q.safetensors", "np") as file:
        ((key, record),) = file.metadata().items()
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    index = json.dumps({"weight_map": dict.fromkeys(tensors, "q.safetensors")}).encode()
    for _ in range(count):
        in_index = chance.random() < 0.5
        damaged = record if in_index else mutated(record.encode(), chance).decode("latin-1")
        save_file(tensors, "q.safetensors", {key: damaged})
        Path("q.safetensors.index.json").write_bytes(mutated(index, chance) if in_index else index)
        status, message = attempt("dequantize", "q.safetensors.index.json", "y.npy", "--force")
        assert (status, message.count("\n")) in [(0, 0), (2, 1)]
        outcomes["refused" if status else "read"] += 1
        if not status:
            assert np.abs(np.load("y.npy") - X).max() <= 0.5
    print("index and quantised record", dict(outcomes))
    assert outcomes["refused"]
