#!/usr/bin/env python3
"""Checks that an installed binary serves: it scores a fixture's prompt as transformers does, continues it, and has
its page. Usage: check_serving.py [RUNNER...] JUMAR"""

import json
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import FIXTURE, check, free_port, running

# Few, since the binary may be unoptimised and under qemu.
PROMPT_TOKENS, NEW_TOKENS = 48, 8


def main(jumar: list[str]) -> None:
    expected, port = json.loads((FIXTURE / "expected.json").read_text()), free_port()
    request = {
        "model": "m",
        "prompt": expected["prompt"][:PROMPT_TOKENS],
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "echo": True,
        "logprobs": 1,
    }
    flags = ["--served-model-name", "m", "--device", "cpu", "--port", str(port)]
    with running([*jumar, "serve", str(FIXTURE), *flags], port) as server:
        reply, page = server.post("/v1/completions", request), server.get("/")

    scores = reply["choices"][0]["logprobs"]["token_logprobs"][1:PROMPT_TOKENS]
    error = statistics.median(abs(ours - theirs) for ours, theirs in zip(scores, expected["logprobs"]))
    check(error <= 3 * expected["bf16_median_error"], f"the scores are transformers' (median error {error:.4f})")
    check(reply["usage"]["completion_tokens"] == NEW_TOKENS, f"{NEW_TOKENS} tokens follow it")
    check("<html" in page, "the page is built in")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
