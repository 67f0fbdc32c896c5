"""A decoder for Llama and SmolLM2. One function reads the prompt, and then makes each token in a CUDA graph.

    python examples/llama_decoder.py "The capital of France is" [--model NAME_OR_FOLDER] [--bits 4]

It needs `pip install '.[examples,torch]'`: transformers reads the checkpoint, and PyTorch holds the arrays.
"""

import argparse
import math

import torch
import transformers

import hopsack as hs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUPPORTED = {
    "model_type": ["llama"],
    "hidden_act": ["silu"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "quantization_config": [None],
    "rope_type": ["default", "linear", "llama3"],
}


def matrix(weights, name):
    """A weight, as [out, in]. One of 4 bits is unpacked in the registers of the product that reads it."""
    if f"{name}_scales" in weights:
        return hs.dequantize(weights[name], weights[f"{name}_scales"], packing="hopsack")
    return weights[name]


def rotate(x, cos, sin):
    first, second = hs.split(x, 2, axis=-1)
    return x * cos + hs.concat([-second, first], axis=-1) * sin


def layer(x, keys, values, length, cos, sin, weights, eps):
    """x is [count, width], for the last of `length` tokens. The caches are [heads, capacity, head size]."""
    count, start = len(x), length - len(x)

    def linear(x, name):
        return x @ matrix(weights, f"{name}_proj").T

    def heads(x):
        return hs.moveaxis(hs.reshape(x, (count, -1, keys.shape[-1])), 0, 1)

    h = hs.rms_norm(x, weights["input_layernorm"], eps=eps)
    q, k, v = (heads(linear(h, name)) for name in "qkv")
    keys = keys.at[:, start : start + count].set(rotate(k, cos, sin))
    values = values.at[:, start : start + count].set(v)
    h = hs.attention(rotate(q, cos, sin), keys, values, causal=True, lengths=length)
    x = x + linear(hs.reshape(hs.moveaxis(h, 0, 1), (count, -1)), "o")

    h = hs.rms_norm(x, weights["post_attention_layernorm"], eps=eps)
    x = x + linear(hs.silu(linear(h, "gate")) * linear(h, "up"), "down")
    return x, keys, values


def forward(count, eps, text, length, *caches, embedding, cos, sin, norm, head, **weights):
    """Reads the last `count` of the text's `length` tokens into the caches, and appends the likeliest token.

    Returns the logits for that token, and then the text, its length and the caches as they are afterwards.
    """
    start, updated = length - count, []
    tokens, cos, sin = (array[start : start + count] for array in (text, cos, sin))
    x = embedding[tokens]
    for number, (keys, values) in enumerate(zip(caches[::2], caches[1::2], strict=True)):
        own = {name.removeprefix(f"layer{number}_"): array for name, array in weights.items()}
        x, keys, values = layer(x, keys, values, length, cos, sin, own, eps)
        updated += [keys, values]
    logits = hs.rms_norm(x[-1:], norm, eps=eps) @ head.T
    return logits, text.at[length].set(hs.argmax(logits)), length.at[...].add(1), *updated


def quantize(weight):
    """Rounds to 4 bits, with a scale for up to 128 neighbours that makes the largest of them -8."""
    rows, columns = weight.shape
    groups = hs.reshape(weight.astype(hs.float32), (rows, -1, math.gcd(columns, 128)))
    low, high = hs.min(groups, axis=-1), hs.max(groups, axis=-1)
    scales = (hs.where(high > -low, high, low) / -8).astype(weight.dtype)
    nibbles = hs.clip(hs.round(groups / scales[:, :, None]) + 8, 0, 15).astype(hs.int32)
    words = hs.sum(hs.reshape(nibbles, (rows, -1, 8)) << 4 * hs.arange(8), axis=-1).astype(hs.int32)
    return hs.repack(words, scales, packing="compressed-tensors")


def check_supported(config):
    found = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    for name, choices in SUPPORTED.items():
        if found.get(name) not in choices:
            expected = " or ".join(map(repr, choices))
            raise ValueError(f"The model's {name} is {found.get(name)!r}; expected {expected}.")


def layer_weights(model):
    """Each with its name as an argument of `forward`: "0.self_attn.q_proj.weight" is "layer0_q_proj"."""
    for path, weight in model.model.layers.named_parameters():
        number, *_, part, _ = path.split(".")
        yield f"layer{number}_{part}", weight


class Decoder:
    """Continues a text of up to `capacity` tokens. A bfloat16 model that is not on a GPU is simulated."""

    def __init__(self, model, capacity, bits=16):
        check_supported(config := model.config)
        if bits not in (16, 4):
            raise ValueError(f"bits is {bits}; expected 16 or 4.")
        body, device = model.model, "cuda" if model.device.type == "cuda" else "sim"
        self.program, self.eps = hs.jit(forward, device=device), config.rms_norm_eps
        with torch.device(model.device):
            self.text = torch.zeros(capacity, dtype=torch.int32)
            self.length = torch.tensor(1, dtype=torch.int32)
            shape = (config.num_key_value_heads, capacity, config.head_dim)
            self.caches = [torch.zeros(shape, dtype=model.dtype) for _ in range(2 * len(body.layers))]
            cos, sin = body.rotary_emb(self.caches[0], torch.arange(capacity)[None])

        self.weights = {"embedding": body.embed_tokens.weight, "cos": cos[0], "sin": sin[0]}
        self.weights |= {"norm": body.norm.weight, "head": model.lm_head.weight}
        to_4_bits = hs.jit(quantize, device=device)
        for name, weight in layer_weights(model):
            if bits == 4 and weight.ndim == 2:
                weight, self.weights[f"{name}_scales"] = to_4_bits(weight.detach())
            self.weights[name] = weight

    @torch.no_grad()
    def advance(self, count=1):
        """Runs `forward` in place. Its state stays on the device, so one CUDA graph serves every step."""
        state = (self.text, self.length, *self.caches)
        return self.program(count, self.eps, *state, **self.weights, out=(None, *state))[0]

    def captured(self):
        """A function like `advance` that replays a CUDA graph, and so overwrites the logits it last gave."""
        self.advance()  # which compiles
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = self.advance()

        def replay():
            graph.replay()
            return logits

        return replay

    def generate(self, prompt):
        """Yields each token after the prompt with its logits, until the text is full."""
        if not 0 < len(prompt) < len(self.text):
            raise ValueError(f"The prompt has {len(prompt)} tokens; expected 1 to {len(self.text) - 1}.")
        step = self.captured() if self.text.is_cuda else self.advance
        self.text[: len(prompt)] = torch.tensor(prompt)
        self.length.fill_(len(prompt))
        for position in range(len(prompt), len(self.text)):
            logits = self.advance(len(prompt)) if position == len(prompt) else step()
            yield self.text[position].item(), logits[0].clone()


def load(name):
    """The model with that name on the hub, or in that folder. It is checked before any weight is fetched."""
    check_supported(transformers.AutoConfig.from_pretrained(name))
    return transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help=f"a name on the hub or a folder (default {MODEL})")
    parser.add_argument("--bits", type=int, choices=(16, 4), default=16, help="of the layers' weights")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate (default 32)")
    parser.add_argument("--device", choices=("cuda", "sim"), default="cuda", help="sim takes minutes a token")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}; expected 1 or more")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; for the simulator, pass --device sim")
    try:
        model = load(options.model).to("cuda" if options.device == "cuda" else "cpu")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        prompt, streamer = tokenizer.encode(options.prompt), transformers.TextStreamer(tokenizer)
        decoder = Decoder(model, len(prompt) + options.tokens, options.bits)
        del model  # which frees the weights that have been quantised
        for token, _ in decoder.generate(prompt):
            if token == tokenizer.eos_token_id:
                break
            streamer.put(torch.tensor([token]))
        streamer.end()
    except (OSError, ValueError, hs.Error) as error:
        raise SystemExit(f"Cannot run {options.model}: {error}") from None


if __name__ == "__main__":
    main()
