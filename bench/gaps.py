"""Measures how long 4 streams are held up while 4,000-token prompts arrive, for Jumar and for llama.cpp.

Each prompt is sent half a second after the one before was answered. Only the time from the first prompt to the last
answer counts. The total is the prompts' tokens and the streams' together, over that time.
"""

import argparse
import random
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from race import GGUF_TYPES, jumar_command, llama_cpp_command
from workloads import QUANTIZATION, Workload

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import JUMAR, Server, launch

ROUTE = "/v1/completions"
STREAMS = 4
PROMPT_TOKENS = 4000
PAUSE_SECONDS = 0.5
WARM_UP_TOKENS = 8
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
# What the servers are sized for: the streams, and one long prompt at a time.
ROOM = Workload(clients=STREAMS + 1, requests=0, prompt=PROMPT_TOKENS, output=1)


class Run(NamedTuple):
    gaps: list[float]
    first_token_seconds: float
    tokens_per_second: float


def random_prompt(seed: int, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 10_000), k=tokens)


def read_stream(server: Server, seed: int, times: list[float], done: threading.Event) -> None:
    """Notes when each token arrives, up to the first one after `done`."""
    body = {"prompt": random_prompt(seed, 32), "max_tokens": PROMPT_TOKENS, "ignore_eos": True, "seed": seed}
    for _ in server.events(ROUTE, body | SAMPLING):
        times.append(time.monotonic())
        if done.is_set():
            return
    raise SystemExit("a stream ended before the last prompt was answered; lower --prompts")


def await_warm_up(streams: Sequence[list[float]], readers: Sequence[Future[None]]) -> None:
    while min(map(len, streams)) < WARM_UP_TOKENS:
        for reader in readers:
            if reader.done():
                reader.result()
        time.sleep(0.01)


def measure(command: Sequence[object], prompts: int) -> Run:
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    done = threading.Event()
    waits = []
    with launch(command) as server, ThreadPoolExecutor(STREAMS) as pool:
        readers = [pool.submit(read_stream, server, seed, times, done) for seed, times in enumerate(streams)]
        try:
            await_warm_up(streams, readers)
            start = time.monotonic()
            for number in range(prompts):
                if number:
                    time.sleep(PAUSE_SECONDS)
                sent = time.monotonic()
                server.post(ROUTE, {"prompt": random_prompt(STREAMS + number, PROMPT_TOKENS), "max_tokens": 1, **SAMPLING})
                waits.append(time.monotonic() - sent)
            end = time.monotonic()
        finally:
            done.set()
        for reader in readers:
            reader.result()

    gaps = [after - before for times in streams for before, after in pairwise(times) if after > start and before < end]
    streamed = sum(start < moment <= end for times in streams for moment in times)
    return Run(gaps, statistics.mean(waits), (prompts * PROMPT_TOKENS + streamed) / (end - start))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder; for llama.cpp, one from make_model.py")
    parser.add_argument("--tokenizer", help="a folder or hub id, if the model has no tokenizer")
    parser.add_argument("--bits", type=int, choices=QUANTIZATION, default=8)
    parser.add_argument("--prompts", type=int, choices=range(1, 21), default=4, metavar="N", help="how many arrive")
    parser.add_argument("--jumar", type=Path, default=JUMAR, help="the binary")
    parser.add_argument("--llama-server", type=Path, help="also measure this binary of llama.cpp")
    parser.add_argument("--gguf", type=Path, help="the model for llama.cpp, if it is not in the folder")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    commands = {"jumar": jumar_command(options, options.bits, ROOM)}
    if options.llama_server:
        gguf = options.gguf or options.model / f"{GGUF_TYPES[options.bits][0]}.gguf"
        commands["llama.cpp"] = llama_cpp_command(options.llama_server, gguf, ROOM)
    print("contender   gaps  median ms   p99 ms  longest ms  first token s  total tokens/s")
    for name, command in commands.items():
        run = measure(command, options.prompts)
        gaps = [1000 * gap for gap in run.gaps]
        p99 = statistics.quantiles(gaps, n=100, method="inclusive")[98]
        print(
            f"{name:10}{len(gaps):6}{statistics.median(gaps):11.1f}{p99:9.1f}{max(gaps):12.1f}"
            f"{run.first_token_seconds:15.2f}{run.tokens_per_second:16.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
