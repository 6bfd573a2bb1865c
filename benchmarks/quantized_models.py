"""`models.quantize` beside float32 and dynamic int8: python -m benchmarks.quantized_models"""

import argparse
import math
import pydoc_data.topics
import warnings
from functools import partial

import torch
import transformers

import spinkernels as sk
from spinkernels.cli.info import machine_facts
from spinkernels.models import quantize

from .models import twin
from .timing import best_times

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
WHISPER, GPT2 = "openai/whisper-tiny", "distilbert/distilgpt2"
TOKENS, FEW_TOKENS, CALIBRATION_BATCHES = 128, 16, 16
HEADER = ["Model", "Input", "float32", "Dynamic int8", "Ours", "Over float32", "Over dynamic int8"]
HEADER += ["Limit", "Error: dynamic int8", "Error: ours"]


def text_tokens(name, topic, rows):
    """English from the reference manual that comes with Python."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(pydoc_data.topics.topics[topic].split())
    return tokenizer(text, return_tensors="pt").input_ids[0, : rows * TOKENS].view(rows, TOKENS)


def sound_features(seed):
    """30 s of a gliding, pulsing tone with overtones. It is not speech."""
    time = torch.arange(30 * 16000, dtype=torch.float64) / 16000
    phase = 2 * math.pi * (140 + 10 * seed) * time + 60 * torch.sin(3 * time)
    sound = sum(torch.sin(n * phase) / n for n in range(1, 20)) * torch.sin(11 * time).relu()
    sound += 0.01 * torch.randn(len(time), generator=torch.Generator().manual_seed(seed))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return extractor(0.1 * sound.numpy(), sampling_rate=16000, return_tensors="pt").input_features


def whisper_step(tokens, encoded, model):
    inputs = {"encoder_outputs": encoded, "use_cache": True}
    cache = model(decoder_input_ids=tokens[:, :-1], **inputs).cache

    def step():
        logits = model(decoder_input_ids=tokens[:, -1:], cache=cache, **inputs).logits
        cache.crop(-1)
        return logits

    return step


def whisper_case():
    """The model, calibration batches, and for each input a function from a model to its call."""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    features, (tokens, *others) = sound_features(0), text_tokens(WHISPER, "execmodel", 5)[:, None]
    batches = (
        {"input_features": sound_features(seed), "decoder_input_ids": row}
        for seed, row in enumerate(others, 1)
    )
    encoded = model.get_encoder()(features)
    phases = {
        "encoder, 30 s": lambda m: lambda: m.get_encoder()(features)[0],
        "decoder, 1 token": partial(whisper_step, tokens[:, :FEW_TOKENS], encoded),
    }
    return model, batches, phases


def text_case(name):
    auto = transformers.AutoModelForCausalLM if name == GPT2 else transformers.AutoModel
    tokens = text_tokens(name, "execmodel", 1)
    phases = {
        f"{count} tokens": lambda m, x=tokens[:, :count]: lambda: m(x)[0]
        for count in (FEW_TOKENS, TOKENS)
    }
    batches = text_tokens(name, "specialnames", CALIBRATION_BATCHES)[:, None]
    return auto.from_pretrained(name), list(batches), phases


def dynamic_int8(model):
    """With a scale for each row of a weight, which is more accurate than its default of one."""
    # It does not know `Conv1D`.
    for name, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):
            linear = torch.nn.Linear(*layer.weight.shape)
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(name, linear)
    with warnings.catch_warnings(action="ignore"):
        scheme = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return torch.ao.quantization.quantize_dynamic(model, scheme, inplace=True)


def with_free_products(model):
    """Each linear layer repeats its first result, which leaves the time of everything else."""

    def remembered(forward, results, x):
        if x.shape not in results:
            results[x.shape] = forward(x)
        return results[x.shape]

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            layer.forward = partial(remembered, layer.forward, {})
    return model


def rows(name, arguments):
    stock, batches, phases = whisper_case() if name == WHISPER else text_case(name)
    ours = quantize(twin(stock), arguments.bits, batches if arguments.gptq else None)
    models = {"float32": stock, "dynamic": dynamic_int8(twin(stock)), "ours": ours}
    free = with_free_products(twin(stock))
    for label, phase in phases.items():
        calls = {key: phase(model) for key, model in models.items()}
        expected, *results = (call() for call in calls.values())
        best = best_times(calls | {"free": phase(free)}, arguments.rounds)
        limit = best["float32"] / best.pop("free")
        yield [
            name.rpartition("/")[2],
            label,
            *(f"{seconds * 1e3:,.1f} ms" for seconds in best.values()),
            *(f"{best[key] / best['ours']:.2f}×" for key in ("float32", "dynamic")),
            f"{limit:.2f}×",
            *(f"{(y - expected).norm() / expected.norm():.4f}" for y in results),
        ]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MINILM, BERT, WHISPER, GPT2])
    parser.add_argument("--bits", type=int, choices=[4, 8], default=8)
    parser.add_argument("--gptq", action="store_true", help="calibrate on other inputs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10, help="the best of this many counts")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    sk.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{machine_facts()['CPU']}, torch {torch.__version__}, {vars(arguments)}\n")
    print(f"| {' | '.join(HEADER)} |\n|{'---|' * 2}{'---:|' * (len(HEADER) - 2)}")
    for name in arguments.models:
        for row in rows(name, arguments):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
