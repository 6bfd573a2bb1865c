"""Whole models with and without `accelerate`, as a Markdown table: python -m benchmarks.models"""

import argparse
import copy
from functools import partial

import torch
import transformers

import spinkernels as sk
from spinkernels.models import accelerate

from .timing import best_times

ENCODER = "google-bert/bert-base-uncased"
MODELS = [ENCODER, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PREFILL_TOKENS, CONTEXT_TOKENS = 256, 64


def twin(model):
    """A copy with the very same weights, so that where they lie in memory favours nobody."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def prefill(model, tokens):
    # As in `generate`, only the last token's logits are wanted.
    return partial(model, tokens, **({"logits_to_keep": 1} if model.can_generate() else {}))


def decode(model, tokens):
    cache = model(tokens[:, :CONTEXT_TOKENS], use_cache=True).cache

    def step():
        model(tokens[:, -1:], cache=cache)
        cache.crop(-1)

    return step


def rows(name, dtype, rounds):
    auto = transformers.AutoModel if name == ENCODER else transformers.AutoModelForCausalLM
    stock = auto.from_pretrained(name, dtype=dtype)
    # The second stock model shows how much of a difference is noise.
    models = {"stock": stock, "ours": accelerate(twin(stock)), "control": twin(stock)}
    tokens = torch.randint(stock.config.vocab_size, (1, PREFILL_TOKENS))
    phases = {f"prefill, {PREFILL_TOKENS} tokens": prefill}
    if stock.can_generate():
        phases[f"decode, after {CONTEXT_TOKENS} tokens"] = decode
    for label, phase in phases.items():
        best = best_times({key: phase(model, tokens) for key, model in models.items()}, rounds)
        yield [
            name.rpartition("/")[2],
            label,
            *(f"{best[key] * 1e3:,.1f} ms" for key in ("stock", "ours")),
            *(f"{best['stock'] / best[key]:.2f}×" for key in ("ours", "control")),
        ]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--rounds", type=int, default=10, help="the best of this many counts")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(sk.get_num_threads())
    transformers.logging.set_verbosity_error()
    table = [["Model", "Phase", "Stock", "`accelerate`", "Speed-up", "Stock against itself"]]
    table.append(["---"] * 2 + ["---:"] * 4)
    for name in arguments.models:
        table += rows(name, arguments.dtype, arguments.rounds)
    print(
        f"{arguments.dtype}, {sk.get_num_threads()} threads, best of {arguments.rounds}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}.\n"
    )
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
