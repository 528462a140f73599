"""Soak a server whose KV pool is small with clients of which a third cancel, stall or send rubbish.

The model is a tiny hybrid that sees pictures and drafts with its MTP head. Further flags go to the server.

The clients come in waves, so that they fight for the pool while the machine stays mostly idle. It passes if every
honest reply equals its solo run on a server without drafts or a prefix cache, nothing gets a 5xx, all gauges end at
zero, and resident memory ends within 5% of what it was a quarter of the way in. It needs Linux, and nothing but Python.
"""

import argparse
import asyncio
import base64
import json
import random
import socket
import struct
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from harness import GAUGES, JUMAR, PATIENCE, Server, check, serve, wait_for
from stand_ins import FAMILIES, StandIn

Body = dict[str, Any]
Reply = tuple[str, list[int], list[float]]

FLAGS = (
    "--block-size 32 --num-gpu-blocks-override 32 --max-model-len 256 --body-timeout 10 --header-timeout 10 --send-timeout 10 "
    # Small enough to be full early, so that later growth is a leak.
    "--mm-processor-cache-gb 0.001 "
    # These limits are on the clock, and a soak at low priority may get no CPU for a while.
    "--grammar-timeout 300 --mask-timeout 300"
)
DRAFTS = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3}))
STALL_SECONDS = 12
LONG: Body = {"prompt": [11, 12, 13], "max_tokens": 64, "ignore_eos": True, "stream": True, "logprobs": 20}


def route(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def post(body: bytes, path: str = "/v1/completions", length: int | None = None) -> bytes:
    """HTTP/1.0, whose answers come without chunk framing."""
    head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {length or len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def post_json(body: Body) -> bytes:
    return post(json.dumps(body).encode(), route(body))


def bitmap(rng: random.Random) -> bytes:
    """A BMP file of noise. Its width is a multiple of four, so its rows need no padding."""
    width, height = 4 * rng.randint(2, 12), rng.randint(8, 48)
    pixels = rng.randbytes(3 * width * height)
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24) + pixels


def question(files: list[bytes], text: str) -> Body:
    urls = ["data:image/bmp;base64," + base64.b64encode(file).decode() for file in files]
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}], "logprobs": True}


def honest_requests(rng: random.Random) -> list[Body]:
    """Greedy and seeded, some under a grammar or a stop string, and many with a prefix or a picture in common."""
    prefixes = [rng.choices(range(300), k=length) for length in (0, 40, 70)]
    pictures = [bitmap(rng) for _ in range(12)]
    extras: list[Body] = [{"temperature": 0}, {"top_k": 20}, {"stop": ["e"]}, {"structured_outputs": {"regex": "[a-z ]+"}}]

    def prompt() -> Body:
        if rng.random() < 0.4:
            return question(rng.choices(pictures, k=rng.randint(1, 2)), "".join(rng.choices("abc ", k=rng.randint(1, 30))))
        return {"prompt": rng.choice(prefixes) + rng.choices(range(300), k=rng.randint(1, 30)), "logprobs": 0}

    def limits() -> Body:
        return {"max_tokens": rng.randint(1, rng.choice([12, 12, 12, 150])), "return_token_ids": True}

    return [prompt() | limits() | rng.choice(extras) | {"seed": seed} for seed in range(300)]


def joined(replies: list[Body]) -> Reply:
    """The text, tokens and log-probabilities of a completion or a chat, whole or in events."""
    text = ""
    tokens: list[int] = []
    logprobs: list[float] = []
    for choice in (reply["choices"][0] for reply in replies):
        text += choice.get("text") or (choice.get("message") or choice.get("delta", {})).get("content") or ""
        tokens += choice.get("token_ids") or []
        scores = choice.get("logprobs") or {}
        logprobs += scores.get("token_logprobs") or [token["logprob"] for token in scores.get("content") or []]
    return text, tokens, logprobs


def solo_runs(args: argparse.Namespace, more_flags: list[str]) -> list[tuple[Body, Reply]]:
    with serve(args, *FLAGS.split(), *more_flags, "--no-enable-prefix-caching") as plain:
        runs = [(body, joined([plain.post(route(body), body)])) for body in honest_requests(random.Random(args.seed))]
    check(all(len(tokens) == len(logprobs) > 0 for _, (_, tokens, logprobs) in runs), "each solo run has scored tokens")
    return runs


class Clients:
    def __init__(self, server: Server, solo: list[tuple[Body, Reply]], seed: int) -> None:
        self.port, self.solo, self.rng = server.port, solo, random.Random(seed)
        self.counts: Counter[str] = Counter()

    @asynccontextmanager
    async def sending(self, data: bytes) -> AsyncIterator[asyncio.StreamReader]:
        # At once, so that no wait for the CPU comes between the two and runs into the server's timeout.
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(data)
        reader, writer = await asyncio.open_connection(sock=connection, limit=1024)
        try:
            yield reader
        finally:
            writer.transport.abort()

    def note_status(self, answer: bytes) -> None:
        self.counts["5xx"] += answer[len("HTTP/1.0 "):].startswith(b"5")

    async def honest(self) -> None:
        body, solo = self.rng.choice(self.solo)
        stream = self.rng.random() < 0.5
        async with self.sending(post_json({**body, "stream": stream})) as reader:
            head, _, text = (await reader.read()).partition(b"\r\n\r\n")
        self.note_status(head)
        events = [event.removeprefix(b"data: ") for event in text.split(b"\n\n")[:-2]] if stream else [text]
        try:
            same = head.startswith(b"HTTP/1.0 200") and joined([json.loads(event) for event in events]) == solo
        except (KeyError, ValueError):
            same = False
        if not same:
            self.counts["wrong"] += 1
            print(f"an honest client sent {body} and got {head[:12]!r} {text[-300:]!r}")

    async def cancel(self) -> None:
        about_a_new_picture = question([bitmap(self.rng)], "What?") | {"max_tokens": 64, "ignore_eos": True}
        body = self.rng.choice([LONG, about_a_new_picture]) | {"stream": self.rng.random() < 0.7}
        async with self.sending(post_json(body)) as reader:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.rng.random()):
                    self.note_status(await reader.readexactly(self.rng.randint(12, 4000)))

    async def stall(self) -> None:
        request = post_json(LONG)
        async with self.sending(request[:self.rng.choice([20, len(request) - 5, len(request)])]) as reader:
            await asyncio.sleep(STALL_SECONDS)
            with suppress(ConnectionError):
                self.note_status(await reader.read(12))

    async def rubbish(self) -> None:
        valid = json.dumps(LONG).encode()
        data = self.rng.choice([
            self.rng.randbytes(200) + b"\r\n\r\n",
            post(self.rng.randbytes(200)),
            post(valid[:self.rng.randrange(len(valid))]),
            post(b"[" * 5000),
            post(valid, length=1 << 40),
            post_json({**LONG, self.rng.choice(list(LONG)): self.rng.choice([-7, "x" * 5000, [[]], {}, 1e99])}),
            post_json({**LONG, "structured_outputs": {"regex": f"({self.rng.random()}"}}),
            post_json(question([bitmap(self.rng)[:self.rng.randrange(200)]], "What?")),
        ])
        async with self.sending(data) as reader:
            self.note_status(await reader.read(12))

    async def wave(self, clients: int) -> None:
        unruly = [self.rng.choice([self.cancel, self.stall, self.rubbish]) for _ in range(-(-clients // 3))]
        roles = unruly + [self.honest] * (clients - len(unruly))
        self.rng.shuffle(roles)
        self.counts.update(role.__name__ for role in roles)
        await asyncio.wait_for(asyncio.gather(*(role() for role in roles)), PATIENCE)


def resident_mb(server: Server) -> float:
    return int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1000


def soak(args: argparse.Namespace, server: Server, clients: Clients) -> None:
    start = time.monotonic()
    memory: list[tuple[float, float]] = []
    while (begun := time.monotonic() - start) < 60 * args.minutes:
        asyncio.run(clients.wave(args.clients))
        time.sleep(max(begun + args.period - (time.monotonic() - start), 0))
        memory.append(((time.monotonic() - start) / 60, resident_mb(server)))
        print(f"minute {memory[-1][0]:5.1f}: {memory[-1][1]:.1f} MB, {dict(clients.counts)}", flush=True)

    preemptions, hits = server.metric("num_preemptions_total"), server.metric("prefix_cache_hits_total")
    check(preemptions and hits, f"the pool was fought for: {preemptions:.0f} preemptions, {hits:.0f} cached tokens reused")
    drafted, accepted = (server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
    check(0 < accepted < drafted, f"drafts were both right and wrong: {accepted:.0f} of {drafted:.0f} tokens accepted")
    encoded = server.metric("pictures_encoded_total", "jumar")
    check(encoded, f"the tower encoded {encoded:.0f} pictures")
    check(clients.counts["wrong"] == 0, f"all {clients.counts['honest']} honest replies equal their solo runs")
    check(clients.counts["5xx"] == 0, "no 5xx")
    is_idle = wait_for(lambda: not any(map(server.metric, GAUGES)) and server.get("/load") == '{"server_load":0}', 10)
    check(is_idle, "all gauges are zero")
    early_minute, early = next(sample for sample in memory if sample[0] >= args.minutes / 4)
    last = memory[-1][1]
    check(last <= 1.05 * early, f"resident memory is {last:.1f} MB, after {early:.1f} at minute {early_minute:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jumar", default=str(JUMAR), help="the binary (%(default)s)")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--period", type=float, default=20, help="seconds from one wave to the next")
    parser.add_argument("--seed", type=int, default=0)
    args, more_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.model = f"{scratch}/model"
        model = StandIn(FAMILIES["qwen3.5"], shards=2, ranks=2)
        model.write(Path(args.model), "floats", model.predictable())
        solo = solo_runs(args, more_flags)
        with serve(args, *FLAGS.split(), *DRAFTS, *more_flags) as server:
            soak(args, server, Clients(server, solo, args.seed))


if __name__ == "__main__":
    main()
