"""Measure what speculation gains and what a JSON schema costs, for one client.

Each pair takes turns, round by round, and keeps its best round. The replies with speculation must equal those without.
"""

import json
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import DIRECT, Server, arguments, check, serve

SPECULATION = '{"method": "ngram", "num_speculative_tokens": 3}'
PASSAGE = (
    "The keeper climbed the tower at dusk, trimmed the wick, and wrote the weather in a green book. Ships from the "
    "north carried timber and salt fish, while those from the south brought oranges, glass and letters. In winter the "
    "road to the village flooded twice a day, so his daughter learned to read the tide tables before she could spell "
    "her own name. When the lamp was finally replaced by an electric one, nobody came to tell them; a barge simply "
    "arrived one morning with four men, a crate of cable and a form to be signed."
)
COPY = {"prompt": f"Original:\n{PASSAGE}\n\nExact copy:\n{PASSAGE[:40]}", "temperature": 0}
STORY = {"prompt": "Once upon a time, in a harbour town,", "temperature": 0.8, "top_k": 20, "seed": 1}
FIELDS = {"name": {"type": "string", "maxLength": 30}, "year": {"type": "integer"}, "note": {"type": "string"}}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"structured_outputs": {"json": {"type": "array", "items": ITEM, "minItems": 50}}}
TOKENS = 96


def decode(server: Server, fields: dict[str, Any]) -> tuple[float, str]:
    """Tokens a second after the first, and the text."""
    body = json.dumps({**fields, "max_tokens": TOKENS, "min_tokens": TOKENS, "stream": True}).encode()
    request = urllib.request.Request(f"{server.url}/v1/completions", body, {"Content-Type": "application/json"})
    with DIRECT.open(request) as answer:
        events = [(time.monotonic(), line) for line in answer if line.startswith(b"data: {")]
    text = "".join(json.loads(line.removeprefix(b"data: "))["choices"][0]["text"] for _, line in events)
    return (TOKENS - 1) / (events[-1][0] - events[0][0]), text


def race(name: str, rounds: int, *pair: tuple[Server, dict[str, Any]]) -> tuple[str, str]:
    results = [[decode(*contender) for contender in pair] for _ in range(rounds)]
    (before, one), (after, other) = map(max, zip(*results, strict=True))
    print(f"{name}: {before:.1f} -> {after:.1f} tokens a second, {after / before:.2f} x", flush=True)
    return one, other


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speculation", "schema"])
    args, more_flags = parser.parse_known_args()
    flags = ["--max-model-len", "1024", *more_flags]
    with serve(args, *flags) as plain:
        if args.only != "speculation":
            race("JSON schema", args.rounds, (plain, STORY), (plain, {**STORY, **SCHEMA}))
        if args.only != "schema":
            with serve(args, *flags, "--speculative-config", SPECULATION) as drafting:
                for name, fields in [("copies", COPY), ("does not copy", STORY)]:
                    one, other = race(f"speculation, a reply that {name}", args.rounds, (plain, fields), (drafting, fields))
                    check(one == other, "the reply is the same")


if __name__ == "__main__":
    main()
