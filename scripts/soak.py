"""Soak a server whose KV pool is small with clients of which a third cancel, stall or send rubbish.

The clients come in waves, so that they fight for the pool while the machine stays mostly idle. It passes if every
honest reply equals its solo run, nothing gets a 5xx, all gauges end at zero, and resident memory ends within 5% of
what it was a quarter of the way in. It needs Linux, and nothing but Python.
"""

import asyncio
import json
import random
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from harness import GAUGES, PATIENCE, Server, arguments, check, serve, wait_for

Body = dict[str, Any]
Reply = tuple[str, list[int], list[float]]

FLAGS = (
    "--block-size 32 --num-gpu-blocks-override 32 --max-model-len 256 --body-timeout 10 --header-timeout 10 --send-timeout 10 "
    # That limit is on the clock, and a soak at low priority may get no CPU for a while.
    "--grammar-timeout 300"
)
STALL_SECONDS = 12
LONG: Body = {"prompt": [11, 12, 13], "max_tokens": 64, "ignore_eos": True, "stream": True, "logprobs": 20}


def post(body: bytes, length: int | None = None) -> bytes:
    """HTTP/1.0, whose answers come without chunk framing."""
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {length or len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def honest_requests(rng: random.Random) -> list[Body]:
    """Greedy and seeded, some under a grammar or a stop string, and many with a prefix in common."""
    prefixes = [[rng.randrange(300) for _ in range(length)] for length in (0, 40, 70)]
    extras: list[Body] = [{"temperature": 0}, {"top_k": 20}, {"stop": ["e"]}, {"structured_outputs": {"regex": "[a-z ]+"}}]
    return [
        {"prompt": rng.choice(prefixes) + [rng.randrange(300) for _ in range(rng.randint(1, 30))], "seed": seed,
         "max_tokens": rng.randint(1, rng.choice([12, 12, 12, 150])), "logprobs": 0, "return_token_ids": True, **rng.choice(extras)}
        for seed in range(300)
    ]


def joined(replies: list[Body]) -> Reply:
    choices = [reply["choices"][0] for reply in replies]
    return ("".join(choice["text"] for choice in choices), [token for choice in choices for token in choice["token_ids"]],
            [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]])


class Clients:
    def __init__(self, server: Server, seed: int) -> None:
        self.port, self.rng = server.port, random.Random(seed)
        self.solo = [(body, joined([server.post("/v1/completions", body)])) for body in honest_requests(self.rng)]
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
        async with self.sending(post(json.dumps({**body, "stream": stream}).encode())) as reader:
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
        async with self.sending(post(json.dumps({**LONG, "stream": self.rng.random() < 0.7}).encode())) as reader:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.rng.random()):
                    self.note_status(await reader.readexactly(self.rng.randint(12, 4000)))

    async def stall(self) -> None:
        request = post(json.dumps(LONG).encode())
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
            post(json.dumps({**LONG, self.rng.choice(list(LONG)): self.rng.choice([-7, "x" * 5000, [[]], {}, 1e99])}).encode()),
            post(json.dumps({**LONG, "structured_outputs": {"regex": f"({self.rng.random()}"}}).encode()),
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


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--period", type=float, default=20, help="seconds from one wave to the next")
    parser.add_argument("--seed", type=int, default=0)
    args, more_flags = parser.parse_known_args()
    with serve(args, *FLAGS.split(), *more_flags) as server:
        clients, start = Clients(server, args.seed), time.monotonic()
        memory: list[tuple[float, float]] = []
        while (begun := time.monotonic() - start) < 60 * args.minutes:
            asyncio.run(clients.wave(args.clients))
            time.sleep(max(begun + args.period - (time.monotonic() - start), 0))
            memory.append(((time.monotonic() - start) / 60, resident_mb(server)))
            print(f"minute {memory[-1][0]:5.1f}: {memory[-1][1]:.1f} MB, {dict(clients.counts)}", flush=True)

        counts, (early_minute, early) = clients.counts, next(sample for sample in memory if sample[0] >= args.minutes / 4)
        preemptions, hits = server.metric("num_preemptions_total"), server.metric("prefix_cache_hits_total")
        check(preemptions and hits, f"the pool was fought for: {preemptions:.0f} preemptions, {hits:.0f} cached tokens reused")
        check(counts["wrong"] == 0, f"all {counts['honest']} honest replies equal their solo runs")
        check(counts["5xx"] == 0, "no 5xx")
        check(wait_for(lambda: not any(map(server.metric, GAUGES)) and server.get("/load") == '{"server_load":0}', 10), "all gauges are zero")
        check(memory[-1][1] <= 1.05 * early, f"resident memory is {memory[-1][1]:.1f} MB, after {early:.1f} at minute {early_minute:.1f}")


if __name__ == "__main__":
    main()
