"""Put servers behind vllm-router, kill some under load, and demand that the fleet goes on.

By default there are three whole servers, and one is killed. With --split, two compute prompts and two write replies,
one of each is killed, and every reply must be the one that a lone server gives.

It needs `pip install vllm-router`. The router's flags are those of docs/fleet.md.
"""

import argparse
import json
import os
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from harness import Server, arguments, check, free_port, running, serve, wait_for

SERVER_FLAGS = "--threads 1 --block-size 32 --num-gpu-blocks-override 512 --max-model-len 2048"
ROUTER_FLAGS = (
    "--worker-startup-check-interval 1 "
    "--health-check-interval-secs 2 --health-failure-threshold 2 --health-success-threshold 1 "
    "--cb-failure-threshold 2 --cb-timeout-duration-secs 5 --retry-max-retries 5"
)
CLIENTS = 8
# The seconds within which those flags have the router notice a dead server.
NOTICED = 5

# When a request was sent, and whether it succeeded.
Outcome = tuple[float, bool]


def topic(number: int, length: int = 160) -> str:
    return "".join(random.Random(number).choices("abcdefghijklmnopqrstuvwxyz ", k=length))


def fetched(server: Server) -> float:
    return server.metric("external_prefix_cache_hits_total")


def served(server: Server) -> float:
    return server.metric("request_success_total")


@contextmanager
def route(args: argparse.Namespace, *flags: str) -> Iterator[Server]:
    port = free_port()
    ports = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    with running([args.router, *ports.split(), *ROUTER_FLAGS.split(), *flags], port) as router:
        yield router


@contextmanager
def load(ask: Callable[[int, int], None]) -> Iterator[list[Outcome]]:
    """Has each client call `ask` with its own number and a count, until the block ends."""
    outcomes: list[Outcome] = []
    stop = threading.Event()

    def keep_asking(client: int) -> None:
        count = 0
        while not stop.wait(0.05):
            sent = time.monotonic()
            try:
                ask(client, count)
                outcomes.append((sent, True))
            except (OSError, ValueError):
                outcomes.append((sent, False))
            count += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(keep_asking, client) for client in range(CLIENTS)]
        try:
            yield outcomes
        finally:
            stop.set()
        for client in clients:
            client.result()


def kill_while_busy(server: Server) -> float:
    wait_for(lambda: server.get("/load") != '{"server_load":0}', 10)
    server.process.kill()
    return time.monotonic()


def whole_servers(args: argparse.Namespace, stack: ExitStack) -> None:
    servers = [stack.enter_context(serve(args, *SERVER_FLAGS.split())) for _ in range(3)]
    urls = [server.url for server in servers]
    router = stack.enter_context(route(args, "--policy", "cache_aware", "--worker-urls", *urls))

    def ask(client: int, count: int) -> None:
        prompt = topic(1000 * client + count // 4) + str(count)
        body = {"model": "m", "prompt": prompt, "max_tokens": 8, "ignore_eos": True}
        if router.post("/v1/completions", body)["usage"]["completion_tokens"] != 8:
            raise ValueError("a reply is short")

    for count in range(4):
        ask(-1, count)
    check(sorted(map(served, servers)) == [0, 0, 4], "requests with one prefix go to one server")
    check(sum(server.metric("prefix_cache_hits_total") for server in servers), "and find it in that server's cache")

    with load(ask) as outcomes:
        check(wait_for(lambda: min(map(served, servers)) >= args.requests / 15, 60), "under load all three serve")
        victim, survivors = servers[0], servers[1:]
        killed = kill_while_busy(victim)
        goal = sum(map(served, survivors)) + args.requests
        check(wait_for(lambda: sum(map(served, survivors)) >= goal, 120), "with one killed, the other two go on")
        revived = stack.enter_context(serve(args, *SERVER_FLAGS.split(), port=victim.port))
        check(wait_for(lambda: served(revived), 60), "restarted, it gets requests again")
    later = [succeeded for sent, succeeded in outcomes if sent > killed]
    check(all(later), f"{sum(later)} of the {len(later)} requests sent after the kill succeeded")
    print(f"{sum(not succeeded for sent, succeeded in outcomes if sent <= killed)} sent before it failed")


def tokens(server: Server, number: int) -> list[int]:
    """The greedy reply to one of a few prompts. Every other one is a chat."""
    text = topic(number, 30 + 5 * number)
    body = {"model": "m", "max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    if number % 2:
        reply = server.post("/v1/chat/completions", {**body, "messages": [{"role": "user", "content": text}]})
    else:
        reply = server.post("/v1/completions", {**body, "prompt": text})
    return reply["choices"][0]["token_ids"]


def split_servers(args: argparse.Namespace, stack: ExitStack) -> None:
    with serve(args, *SERVER_FLAGS.split()) as lone:
        wanted = [tokens(lone, number) for number in range(6)]

    def start(role: str, *flags: str) -> Server:
        config = json.dumps({"kv_connector": "MooncakeConnectorV1", "kv_role": role, "kv_port": 0})
        return stack.enter_context(serve(args, *SERVER_FLAGS.split(), "--kv-transfer-config", config, *flags))

    os.environ["JUMAR_CLUSTER_KEY"] = secrets.token_hex()
    producers = [start("kv_producer") for _ in range(2)]
    # Without a cache of their own, the consumers fetch every prompt whole.
    consumers = [start("kv_consumer", "--no-enable-prefix-caching") for _ in range(2)]
    workers = [f"--prefill={server.url}" for server in producers] + [f"--decode={server.url}" for server in consumers]
    router = stack.enter_context(route(args, "--vllm-pd-disaggregation", "--policy", "round_robin", *workers))
    wrong = []

    def ask(client: int, count: int) -> None:
        number = (client + count) % len(wanted)
        if tokens(router, number) != wanted[number]:
            wrong.append(number)

    with load(ask) as outcomes:
        servers = producers + consumers
        check(wait_for(lambda: min(map(served, servers)) >= args.requests / 15, 60), "under load all four serve")
        check(all(map(fetched, consumers)), "both consumers fetch their prompts")
        killed = max(kill_while_busy(victim) for victim in (producers[0], consumers[0]))
        goal = served(consumers[1]) + args.requests
        check(wait_for(lambda: served(consumers[1]) >= goal, 120), "with one of each killed, the other two go on")
        noticed = killed + NOTICED
        time.sleep(max(0, noticed + 1 - time.monotonic()))
        before = fetched(consumers[1])
        check(wait_for(lambda: fetched(consumers[1]) > before, 60), "and prompts are still transferred")
    answered = sum(succeeded for _, succeeded in outcomes)
    check(not wrong, f"{answered - len(wrong)} of the {answered} replies were those of a lone server")
    later = [succeeded for sent, succeeded in outcomes if sent > noticed]
    check(later and all(later), f"{sum(later)} of the {len(later)} requests sent after {NOTICED} s succeeded")
    print(f"{len(outcomes) - answered} sent before that got an error")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--router", default="vllm-router", help="the router's command")
    parser.add_argument("--split", action="store_true", help="split prefill from decode")
    parser.add_argument("--requests", type=int, default=300, help="how many must be served after a kill (%(default)s)")
    args = parser.parse_args()
    with ExitStack() as stack:
        (split_servers if args.split else whole_servers)(args, stack)


if __name__ == "__main__":
    main()
