"""Tiny random language models."""

import torch
import transformers

# Every width has a base matrix that is not symmetric, so a missing transpose shows.
_SIZES = {
    "vocab_size": 97,
    "hidden_size": 80,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "Mistral": {},
    "Qwen2": {},
    "Qwen3": {"attention_bias": True, "head_dim": 28},
}
TOKENS = torch.randint(97, (2, 13), generator=torch.Generator().manual_seed(0))


def tiny_model(family="Llama", **options):
    config = getattr(transformers, f"{family}Config")(**_SIZES | FAMILIES.get(family, {}) | options)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    generator = torch.Generator().manual_seed(1)
    # transformers starts norms at 1 and biases at 0, which would hide mistakes with either.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def weights(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def assert_same_weights(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def assert_close_in_norm(got, expected, bound=1e-5):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert (got.double() - expected.double()).norm() <= bound * expected.double().norm()
