"""Measures what quantising at load costs: perplexity on Python's documentation, through the logprobs API."""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from launch import JUMAR, QUANTIZATION, Server, serve

WINDOWS, WINDOW = 8, 512


def perplexity(server: Server) -> float:
    text = "\n".join(topics.values())[: 10 * WINDOWS * WINDOW]
    tokens = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    logprobs = []
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        reply = server.post(
            "/v1/completions", prompt=tokens[start : start + WINDOW], max_tokens=0, echo=True, logprobs=0
        )
        # Nothing predicts a window's first token.
        logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-statistics.fmean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--jumar", type=Path, default=JUMAR, help="the binary")
    options = parser.parse_args()
    found = {}
    for bits, flags in QUANTIZATION.items():
        with serve([options.jumar, "serve", options.model, *flags]) as server:
            found[bits] = perplexity(server)
        print(f"{bits:2} bits: {found[bits]:7.3f} {found[bits] / found[16] - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
