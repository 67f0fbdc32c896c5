"""The models of `benchmarks.models`, with random weights: at full size, or tiny for the simulator.

    workload = build("llama-decode", "meta")  # or "cuda"; or "cpu" with tiny=True
    workload.run(torch.compile(workload.function))

Nothing is downloaded. The sizes are those of the published configurations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

LLAMA_1B = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 8,  # of 36
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,  # of Qwen3-30B-A3B's 48
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 64,  # of 128
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151_936,
    "experts_implementation": "grouped_mm",
}
BASE_ENCODER = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
}
BERT_BASE = {"model_type": "bert", **BASE_ENCODER, "vocab_size": 30_522}
VIT_B16 = {"model_type": "vit", **BASE_ENCODER, "image_size": 224, "patch_size": 16}
GPT2 = {
    "model_type": "gpt2",
    "num_hidden_layers": 6,  # of 12
    "hidden_size": 768,
    "num_attention_heads": 12,
    "vocab_size": 50_257,
    "bos_token_id": 0,
    "eos_token_id": 0,
    # Each compiler draws other masks, so results with dropout could not be compared.
    **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
}
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 128,
    "image_size": 32,
}
"""What takes the place of each size in a tiny model."""
TINY_BATCH, TINY_TOKENS = 2, 16


class Inference:
    """A forward pass. `function` takes no arguments, and is what a compiler is given."""

    def __init__(self, model, function):
        self.model, self.function, self.eager = model.eval(), function, function

    @torch.no_grad()
    def run(self, function):
        """The work that is timed, done with `eager` or with a compiled `function`."""
        return function()

    def results(self, function):
        """The tensors by which a contender is compared with eager."""
        return [self.run(function)]


class Decoding(Inference):
    """A forward pass that appends to a static cache, each time at the same position."""

    def __init__(self, model, function, cache):
        super().__init__(model, function)
        self.lengths = [layer.cumulative_length for layer in cache.layers]
        self.starts = [length.clone() for length in self.lengths]

    def run(self, function):
        torch._foreach_copy_(self.lengths, self.starts)  # one small kernel, for every contender
        return super().run(function)


class Training:
    """A forward and a backward pass. `function` gives the loss."""

    def __init__(self, model, function):
        self.model, self.function, self.eager = model.train(), function, function

    def run(self, function):
        loss = function()
        return [loss.detach(), *torch.autograd.grad(loss, list(self.model.parameters()))]

    def results(self, function):
        return self.run(function)


class AdamWStep:
    """A step of the optimiser. Eager has PyTorch's fused kernel, and a compiler the `foreach` operations."""

    def __init__(self, parameters):
        self.parameters = parameters
        self.optimizers = [torch.optim.AdamW(parameters, **{x: True}) for x in ("foreach", "fused")]
        for optimizer in self.optimizers:
            optimizer.step()  # which makes its state
        self.function, self.eager = (optimizer.step for optimizer in self.optimizers)

    def run(self, function):
        return function()

    @torch.no_grad()
    def results(self, function):
        """How far two steps from a fresh state move each parameter. They are then put back."""
        for optimizer in self.optimizers:
            torch._foreach_zero_([x for state in optimizer.state.values() for x in state.values()])
        before = [x.clone() for x in self.parameters]
        function()
        function()
        moves = torch._foreach_sub(self.parameters, before)
        torch._foreach_copy_(self.parameters, before)
        return list(moves)


def sized(settings, tiny):
    return {name: TINY.get(name, value) if tiny else value for name, value in settings.items()}


def model_of(auto_class, settings, tiny, dtype=torch.bfloat16):
    config = transformers.AutoConfig.for_model(**sized(settings, tiny), use_cache=False)
    return auto_class.from_config(config, dtype=dtype)


def tokens_for(model, batch, tokens, tiny):
    shape = (min(batch, TINY_BATCH), min(tokens, TINY_TOKENS)) if tiny else (batch, tokens)
    return torch.randint(model.config.vocab_size, shape)


def decode(settings, batch, capacity, tiny):
    """One token for each sequence, with a static cache that is half full."""
    model, capacity = model_of(AutoModelForCausalLM, settings, tiny), TINY_TOKENS if tiny else capacity
    tokens, config = tokens_for(model, batch, 1, tiny), model.config
    cache = transformers.StaticCache(config, max_cache_len=capacity)
    shape = (2, len(tokens), config.num_key_value_heads, capacity // 2, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(shape, dtype=model.dtype), layer)
    # The cache goes by position, since its keyword depends on the version of transformers.
    return Decoding(model, lambda: model(tokens, None, None, cache).logits, cache)


def prefill(settings, batch, tokens, tiny):
    """Gives the logits of each prompt's last token, as `generate` asks for."""
    model = model_of(AutoModelForCausalLM, settings, tiny)
    prompts = tokens_for(model, batch, tokens, tiny)
    return Inference(model, lambda: model(prompts, logits_to_keep=1).logits)


def encode(settings, batch, tokens, tiny):
    """Gives the last hidden states, with no head."""
    model = model_of(AutoModel, settings, tiny)
    texts = tokens_for(model, batch, tokens, tiny)
    return Inference(model, lambda: model(texts).last_hidden_state)


def encode_images(settings, batch, tiny):
    model = model_of(AutoModel, settings, tiny)
    side = model.config.image_size
    images = torch.randn(TINY_BATCH if tiny else batch, 3, side, side, dtype=model.dtype)
    return Inference(model, lambda: model(images).last_hidden_state)


def train(settings, batch, tokens, tiny, autocast=False):
    """In bfloat16, or with float32 weights under autocast."""
    model = model_of(AutoModelForCausalLM, settings, tiny, torch.float32 if autocast else torch.bfloat16)
    model.loss_type = "ForCausalLM"  # which GPT-2 would assume, with a warning that breaks the graph
    texts = tokens_for(model, batch, tokens, tiny)
    kind = "cuda" if texts.is_cuda else "cpu"

    def loss():
        with torch.autocast(kind, torch.bfloat16, enabled=autocast):
            return model(texts, labels=texts).loss

    return Training(model, loss)


def adamw(count, shape, tiny):
    count, shape = (2, (16, 64)) if tiny else (count, shape)
    parameters = [torch.nn.Parameter(0.02 * torch.randn(shape)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn(shape)
    return AdamWStep(parameters)


@dataclass(frozen=True)
class Model:
    title: str
    group: str
    make: Callable
    """Takes whether to be tiny, and makes the workload on PyTorch's default device."""


MODELS = {
    "llama-decode": Model(
        "Llama-3.2-1B, one token, static cache of 2,048, half full",
        "inference",
        partial(decode, LLAMA_1B, 1, 2048),
    ),
    "qwen-decode": Model(
        "Qwen3-8B, 8 layers, one token, batch 16, static cache of 2,048, half full",
        "inference",
        partial(decode, QWEN3_8B, 16, 2048),
    ),
    "llama-prefill": Model("Llama-3.2-1B, 2,048 tokens", "inference", partial(prefill, LLAMA_1B, 1, 2048)),
    "qwen-prefill": Model(
        "Qwen3-8B, 8 layers, 16 x 200 tokens", "inference", partial(prefill, QWEN3_8B, 16, 200)
    ),
    "qwen-moe": Model(
        "Qwen3 MoE, 2 layers of width 2048, 64 experts, 2,048 tokens",
        "inference",
        partial(encode, QWEN3_MOE, 1, 2048),
    ),
    "bert": Model("BERT-base, 64 x 128", "inference", partial(encode, BERT_BASE, 64, 128)),
    "vit": Model("ViT-B/16, batch 64", "inference", partial(encode_images, VIT_B16, 64)),
    "gpt2-train": Model(
        "GPT-2, 6 layers, autocast, 8 x 1,024, forward and backward",
        "training",
        partial(train, GPT2, 8, 1024, autocast=True),
    ),
    "llama-train": Model(
        "Llama-3.2-1B, 4 layers, 2 x 2,048, forward and backward",
        "training",
        partial(train, LLAMA_1B | {"num_hidden_layers": 4}, 2, 2048),
    ),
    "adamw": Model(
        "AdamW, 8 float32 parameters of 4096 x 2048", "optimiser", partial(adamw, 8, (4096, 2048))
    ),
}


def build(name, place, *, tiny=False):
    """The workload of a model on PyTorch's device `place`, with the same weights each time."""
    torch.manual_seed(0)
    with torch.device(place):
        return MODELS[name].make(tiny)
