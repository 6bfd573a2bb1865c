"""Whole models beside llama.cpp: bytes, KL, tokens a second, memory and the time to start.

python3 tools/dev.py benchmark-llm --text FILE --work FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import numpy as np

import spinkernels as sk
from spinkernels import llm
from spinkernels.llm import evaluation
from spinkernels.llm.native import NativeLayers
from spinkernels.llm.source import COMPRESSED_WEIGHTS, find_folder
from spinkernels.ops.plans import plan_for
from spinkernels.runtime.kept_code import FOLDER_VARIABLE

from . import answers, language_report, limits
from . import llama_cpp_peer as peer
from .timing import busy_core

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
_KL_TOKENS, _FOLLOWING = 2048, 32
# More lengths than a model keeps plans for, so that every prompt pays for being new.
_SHORT_LENGTHS = range(5, 65, 3)
_PEER_KINDS = ["Q4_0", "IQ4_NL", "Q4_K_M", "Q8_0"]
_STEP_NAMES = {"Product": "products", "Attend": "attention", "RowLoop": "inputs"}
# Long enough for the last contender's threads to stop spinning.
_SETTLING_SECONDS = 0.25
_PEAK_MEMORY = """
import re, sys
from spinkernels import llm
model = llm.load(sys.argv[1])
cache = model.new_cache()
model.logits([1] * 256, cache, last_only=True)
for _ in model.generate([1] * 256, max_tokens=32, cache=cache):
    pass
used = sum(cache.layer_bytes(len(cache)))
# getrusage would give the peak of the process that started this one.
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
print(int(peak[1]) * 1024 - model.nbytes - used)
"""


class Files:
    """One model's contenders. Each is made when it is first needed, and kept for the next run."""

    def __init__(self, name, work, text):
        self.name, self.text, self.label = name, text, Path(name).name.removesuffix("-Instruct")
        self.folder = work / Path(name).name
        self.folder.mkdir(parents=True, exist_ok=True)

    def _made(self, name, make):
        if not (path := self.folder / name).exists():
            make(unfinished := path.with_name(f"unfinished-{name}"))
            unfinished.rename(path)
        return path

    def ours(self, bits=4):
        compress = partial(llm.compress, self.name, bits=bits, force=True, progress=True)
        return self._made(f"{bits}-bit", compress)

    def gguf(self, kind, *, importance=False):
        if kind == "F16":
            return self._made("F16.gguf", lambda to: peer.write_float16(find_folder(self.name), to))
        if not importance:
            return self._made(f"{kind}.gguf", lambda to: peer.quantize(self.gguf("F16"), to, kind))
        # From the end of the same text, which is more than a user's model would have.
        (text := self.folder / "importance.txt").write_text(self.text[-20_000:], encoding="utf-8")
        source = self.gguf("F16")
        matrix = self._made("importance.gguf", partial(peer.write_importance, source, text))
        make = partial(peer.quantize_by_importance, source, matrix, kind=kind)
        return self._made(f"{kind}-importance.gguf", make)

    def results(self):
        return {path.stem: json.loads(path.read_bytes()) for path in self.folder.glob("*.json")}

    def ids(self):
        return llm.load(self.ours()).encode(self.text, special_tokens=False)[:_KL_TOKENS]


def quality(files, *, everything):
    """(method, bytes, KL) for each. Without `everything`, only the two at Q4_0's size."""
    original, runs = llm.load(files.name, bits=None), evaluation.runs_of(files.ids())
    expected = [original.logits(run) for run in runs]
    del original

    def kl(model):
        pairs = zip(expected, map(model.logits, runs), strict=True)
        return float(np.concatenate([evaluation.divergences(*pair) for pair in pairs]).mean())

    for bits in (4, 8) if everything else (4,):
        size = (files.ours(bits) / COMPRESSED_WEIGHTS).stat().st_size
        yield f"spinkernels, {bits} bits", size, kl(llm.load(files.ours(bits)))
    kinds = [(kind, False) for kind in (_PEER_KINDS if everything else ["Q4_0"])]
    kinds += [(kind, True) for kind in _PEER_KINDS[:3] if everything and peer.has_programs()]
    for kind, importance in kinds:
        path = files.gguf(kind, importance=importance)
        with closing(peer.Runner(path, threads=sk.get_num_threads(), flash=False)) as runner:
            name = f"llama.cpp {kind}{', importance matrix' * importance}"
            yield name, peer.weight_bytes(path), kl(runner)


def _rates(model, prompt, cache):
    time.sleep(_SETTLING_SECONDS)
    start = time.perf_counter()
    model.logits(prompt, cache, last_only=True)
    middle = time.perf_counter()
    for token in prompt[:_FOLLOWING]:
        logits = model.logits([token], cache, last_only=True)
    end = time.perf_counter()
    return (len(prompt) / (middle - start), _FOLLOWING / (end - middle)), logits


def _plain_read(model):
    matrices = [w for w in model._decoder.weights.values() if isinstance(w, sk.QuantizedWeight)]
    return limits.plain_read(np.frombuffer(matrices[0].packed.codes.base.base, np.uint8))


def _share_of_a_read(read, model, prompt, cache):
    """The time to read all the weights and do nothing else, over that of a token after the prompt.

    Memory's speed drifts within a second, so the two take turns at every token.
    """
    del cache.ids[len(prompt) :]
    read()
    reading = generating = 0
    for token in prompt[:_FOLLOWING]:
        generating += timeit(partial(model.logits, [token], cache, last_only=True), number=1)
        reading += timeit(read, number=1)
    return reading / generating


@contextmanager
def _peers(files, threads):
    """Each with flash attention off and on."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(kind(files.gguf("Q4_0"), threads=threads, flash=flash)))
            for kind in peer.runners()
            for flash in (False, True)
        ]


def _check_agreement(logits, other):
    if not np.corrcoef(logits[0], other[0])[0, 1] > 0.8:
        raise AssertionError("the contenders' logits disagree")


def speed(files, threads, length, rounds):
    """Our median share of a read, then our and each peer's tokens a second for prompt and answer.

    They take turns, and keep their best rates.
    """
    prompt, ours = files.ids()[:length], llm.load(files.ours())
    if len(prompt) < length:
        raise ValueError(f"the text has {len(prompt)} tokens, and the benchmark needs {length}")
    sk.set_num_threads(threads)
    ours.logits(prompt[:1], last_only=True)
    ours.logits(prompt[:130], last_only=True)
    read = _plain_read(ours)
    own, theirs, shares = [], {kind: [] for kind in peer.runners()}, []
    with _peers(files, threads) as peers:
        for _ in range(rounds):
            rates, logits = _rates(ours, prompt, cache := ours.new_cache())
            own.append(rates)
            shares.append(_share_of_a_read(read, ours, prompt, cache))
            for each in peers:
                rates, other = _rates(each, prompt, each.new_cache())
                theirs[type(each)].append(rates)
                _check_agreement(logits, other)
    bests = (best for rates in (own, *theirs.values()) for best in np.max(rates, axis=0))
    return [np.median(shares), *bests]


def short_prompts(files, threads, rounds):
    """Our and each peer's best tokens a second, over prompts that all differ in length."""
    ids, ours, best = files.ids(), llm.load(files.ours()), {}
    prompts = [ids[:length] for length in _SHORT_LENGTHS]
    sk.set_num_threads(threads)
    with _peers(files, threads) as peers:
        # The first round compiles our kernels.
        for model in [ours, *[ours, *peers] * rounds]:
            time.sleep(_SETTLING_SECONDS)
            began = time.perf_counter()
            for prompt in prompts:
                logits = model.logits(prompt, last_only=True)
            rate = sum(_SHORT_LENGTHS) / (time.perf_counter() - began)
            best[type(model)] = max(rate, best.get(type(model), 0))
            _check_agreement(logits, ours.logits(prompts[-1], last_only=True))
    return list(best.values())


def beside_a_busy_core(files, rounds):
    """Tokens a second for prompt and answer: ours on 1, 2 and 16 threads, then llama.cpp's on 2.

    These are means of the rounds' times, since a best round would leave out the scheduler.
    """
    prompt, ours, rates = files.ids()[:256], llm.load(files.ours()), defaultdict(list)
    expected = _rates(ours, prompt, ours.new_cache())[1]
    with _peers(files, 2) as peers, busy_core():
        # The first round compiles our kernels.
        for _ in range(1 + rounds):
            for threads, model in (1, ours), (2, ours), (16, ours), (2, peers[0]), (2, peers[1]):
                sk.set_num_threads(threads)
                pair, logits = _rates(model, prompt, model.new_cache())
                rates[threads, model].append(pair)
                _check_agreement(logits, expected)
    *own, plain, flash = (1 / np.mean(np.reciprocal(each[1:]), axis=0) for each in rates.values())
    return np.concatenate([*own, np.maximum(plain, flash)]).tolist()


def _seconds_to_answer(command, env):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    began = time.perf_counter()
    with subprocess.Popen(command, env=env, **streams) as program:
        assert program.stdout.read(1)
        seconds = time.perf_counter() - began
        program.kill()
    return seconds


def start(files):
    """Seconds from the command to the first piece of an answer, and bytes beyond the model's.

    The times are the first, a later one, a later one uncompressed, and llama.cpp's or None.
    """
    chat = [sys.executable, "-m", "spinkernels", "chat", "--prompt", "Hello"]
    ours, uncompressed = [*chat, files.ours()], [*chat, find_folder(files.name).path]
    theirs, rounds = peer.completion_command(files.gguf("Q4_0"), "Hello"), []
    for _ in range(5):
        with TemporaryDirectory() as kernels:
            run = partial(_seconds_to_answer, env={**os.environ, FOLDER_VARIABLE: kernels})
            first, later, _, rounding = map(run, [ours, ours, uncompressed, uncompressed])
            rounds.append([first, later, rounding, theirs and run(theirs)])
    # Compiling takes memory too.
    command, env = [sys.executable, "-c", _PEAK_MEMORY, files.ours()], {FOLDER_VARIABLE: ""}
    peak = int(subprocess.check_output(command, env=os.environ | env))
    return [*(times[0] and min(times) for times in zip(*rounds, strict=True)), peak]


def profile(files, length):
    """Milliseconds of one token on one thread, for each kind of step, called one at a time."""
    sk.set_num_threads(1)
    model, best = llm.load(files.ours()), {}
    model.logits(files.ids()[:length], cache := model.new_cache(), last_only=True)
    layers = NativeLayers(model._decoder, model._head, cache, 1, 1)
    layers.forward(np.array([[1]]), cache, length)
    planned = layers.sequence(1, 0).steps
    calls = [(planned[task.step].problem, task.operands) for task in layers.wiring.tasks]
    pages = [id(operands[-1]) for problem, operands in calls if _kind(problem) == "Append"]
    pages = dict(zip(pages, cache.addresses.tolist(), strict=True))
    steps = [
        (
            _STEP_NAMES.get(_kind(problem), "other"),
            plan_for(replace(problem, contiguous=False)).run_at,
            [None if x is None else pages.get(id(x), x.ctypes.data) for x in operands],
        )
        for problem, operands in calls
    ]
    for _ in range(20):
        times = dict.fromkeys([*_STEP_NAMES.values(), "other"], 0)
        for kind, run, addresses in steps:
            began = time.perf_counter()
            assert run(*addresses)
            times[kind] += (time.perf_counter() - began) * 1e3
        best = {kind: min(total, best.get(kind, total)) for kind, total in times.items()}
    return [length, *best.values()]


def _kind(problem):
    return type(problem.kernel).__name__


def _measure(files, part, everything, rounds):
    if part == "quality":
        yield from quality(files, everything=everything)
    elif part == "profile":
        yield from (profile(files, length) for length in (256, 2000))
    elif part == "answers":
        sk.set_num_threads(2)
        model = llm.load(files.ours())
        yield [answers.speed_up(model, text) for text in answers.prompts(files.text).values()]
    elif part == "start":
        yield start(files)
    elif part == "busy":
        yield beside_a_busy_core(files, rounds)
    elif part == "short":
        yield from ([threads, *short_prompts(files, threads, rounds)] for threads in (1, 2))
    else:
        for threads in (1, 2):
            length = 256 if part == "speed" else 2000
            yield [threads, length, *speed(files, threads, length, rounds)]


def main():
    parts = ["quality", "speed", "long", "short", "busy", "answers", "start", "profile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8, of 2,048 tokens or more")
    parser.add_argument("--work", type=Path, required=True, help="keeps the models and results")
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="put the kept results in the docs")
    arguments = parser.parse_args()
    text, threads = arguments.text.read_text(encoding="utf-8"), sk.get_num_threads()
    for name in arguments.models:
        files = Files(name, arguments.work, text)
        for part in arguments.parts:
            rows = []
            for row in _measure(files, part, name == MODELS[0], arguments.rounds):
                print(files.label, part, *(f"{x:.4g}" if isinstance(x, float) else x for x in row))
                rows.append(row)
            sk.set_num_threads(threads)
            (files.folder / f"{part}.json").write_text(json.dumps(rows))
    if arguments.write:
        kept = (Files(name, arguments.work, text) for name in MODELS)
        language_report.write({files.label: files.results() for files in kept})


if __name__ == "__main__":
    main()
