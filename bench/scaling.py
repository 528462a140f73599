"""Measure what a request costs at a usual size and at ten times that, and what a huge prompt does to another stream.

A cost is the CPU time of the threads that do the work, so the model's own time is left out. It needs Linux.
"""

import contextlib
import itertools
import json
import random
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import DIRECT, Server, arguments, check, serve

CONTEXT = 32_768
TEXT_THREADS, SCHEDULER_THREADS = "http", "actix"
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
Work = Callable[[Server, int], object]


def words(size: int) -> str:
    return "".join(random.choices("abcdefghijklmnopqrstuvwxyz     ", k=size))


def complete(server: Server, **fields: Any) -> object:
    return server.post("/v1/completions", {"prompt": "a", "max_tokens": 1, "ignore_eos": True, **fields})


def tokenise(server: Server, size: int) -> object:
    return server.post("/tokenize", {"prompt": words(size)})


def match_stops(server: Server, tokens: int) -> object:
    """Each stop string all but matches at every position."""
    [letter] = server.post("/tokenize", {"prompt": "a"})["tokens"]
    return complete(server, max_tokens=tokens, allowed_token_ids=[letter], stop=["a" * n + "b" for n in range(1, 257)])


def parse(server: Server, tokens: int) -> object:
    """A random mix of tags, braces and quotes."""
    allowed = server.post("/tokenize", {"prompt": '<think></think><tool_call></tool_call>{"name": "\\a"}'})["tokens"]
    body = {"messages": [{"role": "user", "content": "a"}], "tools": TOOLS, "allowed_token_ids": allowed}
    return server.post("/v1/chat/completions", {**body, "max_tokens": tokens, "temperature": 2, "seed": 1})


def look_up_prefix(server: Server, tokens: int) -> object:
    """After the first round, the prompt is in the cache."""
    return complete(server, prompt=[11] * tokens)


def queue(server: Server, prompts: int) -> object:
    return complete(server, prompt=[[11]] * prompts)


CASES: list[tuple[str, Work, int, str]] = [
    ("tokenising, bytes", tokenise, 100_000, TEXT_THREADS),
    ("256 stop strings, tokens", match_stops, 500, TEXT_THREADS),
    ("reasoning and tool parsers, tokens", parse, 500, TEXT_THREADS),
    ("prefix index, tokens", look_up_prefix, 2_000, SCHEDULER_THREADS),
    ("queue, prompts", queue, 1_000, SCHEDULER_THREADS),
]


def cpu_ms(server: Server, threads: str, work: Work, size: int) -> float:
    def so_far() -> dict[Path, int]:
        tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
        return {task: int((task / "schedstat").read_text().split()[0]) for task in tasks if threads in (task / "comm").read_text()}

    before = so_far()
    work(server, size)
    return sum(spent - before.get(task, 0) for task, spent in so_far().items()) / 1e6


def longest_gap_ms(server: Server, meanwhile: Callable[[], object]) -> float:
    body = json.dumps({"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": True}).encode()
    request = urllib.request.Request(f"{server.url}/v1/completions", body, {"Content-Type": "application/json"})
    other = threading.Thread(target=meanwhile)
    with DIRECT.open(request) as answer:
        other.start()
        times = [time.monotonic() for _ in itertools.takewhile(lambda _: other.is_alive(), answer)]
    other.join()
    return 1000 * max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    args = arguments(__doc__).parse_args()
    context = json.dumps({"max_position_embeddings": CONTEXT})
    with serve(args, "--hf-overrides", context, "--max-prompts", "10k", "--max-num-seqs", "16", "--threads", "1") as server:
        for name, work, size, threads in CASES:
            usual, large = (min(cpu_ms(server, threads, work, scale * size) for _ in range(3)) for scale in (1, 10))
            check(large < 20 * usual, f"{name}: {size} cost {usual:.2f} ms, and ten times that {large:.2f} ms ({large / usual:.1f} x)")

        huge = words(8_000_000)

        def send_huge() -> None:
            with contextlib.suppress(urllib.error.HTTPError):
                complete(server, prompt=huge)

        quiet, busy = longest_gap_ms(server, lambda: time.sleep(2)), longest_gap_ms(server, send_huge)
        print(f"a stream's longest gap: {quiet:.0f} ms alone, {busy:.0f} ms while a prompt of 8 MB is tokenised")


if __name__ == "__main__":
    main()
