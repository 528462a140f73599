"""Measure what drafts cost and what a draft model gains, for one client.

`verify` and `fail` run the `dense` shape with random weights at 8 bits. `verify` allows only one token, so every n-gram
draft is right, and gives the time of a step that checks three in plain steps. `fail` drafts with a random EAGLE-3 head,
which is never right. `model` lets SmolLM2-135M draft for SmolLM2-360M, and demands the same replies as without drafts.

The servers of a pair take turns, round by round, and each keeps its best round. Further flags go to both.
"""

import argparse
import json
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from decode_speed import COPY, STORY
from harness import DIRECT, ROOT, Server, arguments, check, serve

Json = dict[str, Any]
DENSE = ROOT / "bench/models/dense"
RANDOM = ["--load-format", "dummy", "--quantization", "w8a8"]
DRAFT_TOKENS = 3
CODE = {"prompt": 'def merge_sorted(left, right):\n    """Merge two sorted lists."""\n', "temperature": 0}


def decode(server: Server, fields: Json, tokens: int) -> tuple[float, list[int]]:
    """Tokens a second after the first, and the tokens."""
    asked = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
    request = urllib.request.Request(
        f"{server.url}/v1/completions", json.dumps(fields | asked).encode(), {"Content-Type": "application/json"}
    )
    with DIRECT.open(request) as answer:
        events = [(time.monotonic(), line) for line in answer if line.startswith(b"data: {")]
    parts = [json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"] for _, line in events]
    return (tokens - len(parts[0])) / (events[-1][0] - events[0][0]), [token for part in parts for token in part]


def race(args: argparse.Namespace, flags: list[str], drafts: Json, requests: dict[str, Json], tokens: int) -> None:
    config = json.dumps(drafts | {"num_speculative_tokens": DRAFT_TOKENS})
    flags = ["--max-model-len", "2048", *flags]
    with serve(args, *flags) as plain, serve(args, *flags, "--speculative-config", config) as drafting:

        def counts() -> list[float]:
            return [drafting.metric(f"spec_decode_num_{name}_total") for name in ("draft_tokens", "accepted_tokens")]

        for name, fields in requests.items():
            earlier = counts()
            results = [[decode(server, fields, tokens) for server in (plain, drafting)] for _ in range(args.rounds)]
            (before, one), (after, other) = map(max, zip(*results, strict=True))
            drafted, accepted = ((now - then) / args.rounds for now, then in zip(counts(), earlier, strict=True))
            step = before / after * (tokens - 1) / (tokens - 1 - accepted)
            print(f"{name}: {before:.1f} -> {after:.1f} tokens a second, {after / before:.3f} x")
            print(f"  {accepted:.0f} of {drafted:.0f} drafted tokens were right, and a step took {step:.3f} plain steps")
            check(one == other, "the reply is the same")


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(%(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["verify", "fail", "model"])
    args, flags = parser.parse_known_args()
    dense = argparse.Namespace(**vars(args) | {"model": str(DENSE)})
    if args.only in (None, "verify"):
        repeating = {"prompt": [7] * 8, "temperature": 0, "allowed_token_ids": [7]}
        race(dense, RANDOM + flags, {"method": "ngram"}, {"drafts that are all right": repeating}, 129)
    if args.only in (None, "fail"):
        with tempfile.TemporaryDirectory() as head:
            config = json.loads((DENSE / "config.json").read_text())
            layer = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
            Path(head, "config.json").write_text(json.dumps(config | layer))
            failing = {"a head that is never right": {"prompt": list(range(8)), "temperature": 0}}
            race(dense, RANDOM + flags, {"method": "eagle3", "model": head}, failing, 768)
    if args.only in (None, "model"):
        requests = {"a draft model, on a copy": COPY, "on code": CODE, "on a sampled story": STORY}
        race(args, flags, {"method": "draft_model", "model": args.draft_model}, requests, 96)


if __name__ == "__main__":
    main()
