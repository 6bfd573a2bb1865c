"""`spinkernels evaluate`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path

from ..ops import checks
from .language import add_loading_options, add_model, keep_logs_clean, read_text

_LINES = {
    "tokens": "tokens                    {:,}",
    "perplexity": "perplexity                {:.3f}",
    "reference_perplexity": "the other's perplexity    {:.3f}",
    "kl": "KL, nats a token          {:.4f}",
    "top1_agreement": "top-1 agreement           {:.1%}",
    "bytes": "bytes of weights          {:,}",
    "prompt_tokens_per_second": "prompt, tokens a second   {:.0f}",
    "tokens_per_second": "answer, tokens a second   {:.1f}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--text", metavar="FILE", type=Path, required=True, help="UTF-8 text")
    parser.add_argument(
        "--against", metavar="MODEL", help="the original, run in float32, for KL and agreement"
    )
    parser.add_argument(
        "--tokens",
        metavar="N",
        type=int,
        default=2048,
        help="how many of the text's first tokens, in runs of 512 (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_loading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    text, most = read_text(arguments.text), checks.positive_integer(arguments.tokens, "--tokens")
    keep_logs_clean()
    from .. import llm
    from ..llm import evaluation

    model = llm.load(arguments.model, bits=arguments.bits, kv_bits=arguments.kv_bits)
    ids = evaluation.first_ids(model, text, most)
    if len(ids) < 2:
        raise ValueError(f"{arguments.text} gives {len(ids)} tokens, and at least 2 are needed")
    # Timed first, while no other library's threads are spinning.
    rates = evaluation.speed(model, ids)
    other = None if arguments.against is None else llm.load(arguments.against, bits=None)
    # Without a tokenizer of its own, the other model is taken to share this one's.
    with suppress(FileNotFoundError):
        if other and evaluation.first_ids(other, text, most) != ids:
            raise ValueError("the models' tokenizers differ, so their logits cannot be compared")
    contexts = (each.context for each in (model, other) if each)
    runs = evaluation.runs_of(ids, min(evaluation.RUN, *contexts))
    results = {"tokens": sum(map(len, runs)), **evaluation.quality(model, other, runs)}
    results |= {"bytes": model.nbytes, **rates}
    lines = (_LINES[name].format(value) for name, value in results.items())
    print(json.dumps(results) if arguments.json else "\n".join(lines))
