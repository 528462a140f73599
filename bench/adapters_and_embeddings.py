"""Measure what LoRA adapters cost in one batch, and how fast embedding is beside prefill. Needs numpy.

The model has random weights in the shape of MODEL. The two sides of each pair take turns, and each keeps its best
round. Further flags go to every server.
"""

import argparse
import json
import random
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import JUMAR, Server, launch

ADAPTERS = 4
RANK = 16
REPLY_TOKENS = 64
PROMPT_TOKENS = 256
# Ids that every vocabulary has.
TOKENS = range(256)


def write_adapter(folder: Path, model: Path, seed: int) -> None:
    """A random adapter for every projection of a dense model."""
    config = json.loads((model / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    modules = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    generator = np.random.default_rng(seed)
    header, data = {}, bytearray()
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in modules.items():
            for factor, shape in [("A", (RANK, inputs)), ("B", (outputs, RANK))]:
                start = len(data)
                data += generator.uniform(-0.01, 0.01, shape).astype("<f2").tobytes()
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(TOKENS, k=length) for _ in range(count)]


def generate(server: Server, models: list[str], length: int, reply: int) -> float:
    """The seconds in which one request for each of `models` is answered, when all are sent at once."""

    def ask(model: str, prompt: list[int]) -> None:
        body = {"model": model, "prompt": prompt, "max_tokens": reply, "ignore_eos": True, "temperature": 0}
        server.post("/v1/completions", body)

    start = time.monotonic()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(ask, models, prompts(len(models), length)))
    return time.monotonic() - start


def timed(server: Server, route: str, **body: object) -> float:
    start = time.monotonic()
    server.post(route, body)
    return time.monotonic() - start


def race(rounds: int, first: Callable[[], float], second: Callable[[], float]) -> tuple[float, float]:
    times = [(first(), second()) for _ in range(rounds)]
    return min(one for one, _ in times), min(other for _, other in times)


def measure_adapters(plain: Server, adapted: Server, rounds: int) -> None:
    def compare(name: str, clients: int, length: int, reply: int) -> None:
        names = [f"a{client % ADAPTERS}" for client in range(clients)]
        without, mixed = race(
            rounds,
            lambda: generate(plain, ["base"] * clients, length, reply),
            lambda: generate(adapted, names, length, reply),
        )
        print(f"{name}, {clients} clients: {without:.2f} s, with adapters {mixed:.2f} s, {mixed / without - 1:+.1%}")

    compare("decode", ADAPTERS, 1, REPLY_TOKENS)
    compare("decode", 4 * ADAPTERS, 1, REPLY_TOKENS)
    compare("prefill", ADAPTERS, PROMPT_TOKENS, 1)


def measure_embedding(plain: Server, embedding: Server, rounds: int) -> None:
    count = 8
    prefill, embed = race(
        rounds,
        lambda: timed(plain, "/v1/completions", prompt=prompts(count, PROMPT_TOKENS), max_tokens=1, temperature=0),
        lambda: timed(embedding, "/v1/embeddings", input=prompts(count, PROMPT_TOKENS)),
    )
    tokens = count * PROMPT_TOKENS
    print(f"prefill {tokens / prefill:.0f} tokens a second, embedding {tokens / embed:.0f}, {prefill / embed:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", default=Path(__file__).parent / "models" / "dense")
    parser.add_argument("--jumar", type=Path, default=JUMAR)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    command = [args.jumar, "serve", args.model, "--served-model-name", "base", "--load-format", "dummy", *flags]
    command += ["--no-enable-prefix-caching", "--max-model-len", 1024]
    with tempfile.TemporaryDirectory() as scratch, launch(command) as plain:
        for index in range(ADAPTERS):
            write_adapter(Path(scratch, f"a{index}"), args.model, index)
        modules = [f"a{index}={scratch}/a{index}" for index in range(ADAPTERS)]
        with launch([*command, "--enable-lora", "--max-loras", ADAPTERS, "--lora-modules", *modules]) as adapted:
            measure_adapters(plain, adapted, args.rounds)
        with launch([*command, "--runner", "pooling"]) as embedding:
            measure_embedding(plain, embedding, args.rounds)


if __name__ == "__main__":
    main()
