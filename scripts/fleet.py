"""Put three servers behind vllm-router, kill one under load, and demand that new requests still succeed.

It needs `pip install vllm-router`. The router's flags are those of docs/fleet.md.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from harness import Server, arguments, check, free_port, running, serve, wait_for

SERVER_FLAGS = "--threads 1 --block-size 32 --num-gpu-blocks-override 512 --max-model-len 2048"
ROUTER_FLAGS = (
    "--policy cache_aware --worker-startup-check-interval 1 "
    "--health-check-interval-secs 2 --health-failure-threshold 2 --health-success-threshold 1 "
    "--cb-failure-threshold 2 --cb-timeout-duration-secs 5 --retry-max-retries 5"
)
CLIENTS = 8


def topic(number: int) -> str:
    return "".join(random.Random(number).choices("abcdefghijklmnopqrstuvwxyz ", k=160))


def ask(router: Server, number: int, question: str) -> None:
    body = {"model": "m", "prompt": topic(number) + question, "max_tokens": 8, "ignore_eos": True}
    if router.post("/v1/completions", body)["usage"]["completion_tokens"] != 8:
        raise ValueError("a reply is short")


def load(router: Server, client: int, stop: threading.Event) -> list[tuple[float, bool]]:
    """When each request was sent, and whether it succeeded."""
    outcomes: list[tuple[float, bool]] = []
    while not stop.wait(0.05):
        sent = time.monotonic()
        try:
            ask(router, 1000 * client + len(outcomes) // 4, str(len(outcomes)))
            outcomes.append((sent, True))
        except (OSError, ValueError):
            outcomes.append((sent, False))
    return outcomes


def served(server: Server) -> float:
    return server.metric("request_success_total")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--router", default="vllm-router", help="the router's command")
    args = parser.parse_args()
    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        servers = [stack.enter_context(serve(args, *SERVER_FLAGS.split())) for _ in range(3)]
        port = free_port()
        ports = ["--host", "127.0.0.1", "--port", str(port), "--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command = [args.router, *ports, *ROUTER_FLAGS.split(), "--worker-urls", *(server.url for server in servers)]
        router = stack.enter_context(running(command, port))

        for question in range(6):
            ask(router, -1, str(question))
        check(sorted(map(served, servers)) == [0, 0, 6], "requests with one prefix go to one server")
        check(sum(server.metric("prefix_cache_hits_total") for server in servers), "and find it in that server's cache")

        stop = threading.Event()
        clients = [pool.submit(load, router, client, stop) for client in range(CLIENTS)]
        try:
            check(wait_for(lambda: min(map(served, servers)) >= 20, 60), "under load all three serve")
            victim, survivors = servers[0], servers[1:]
            wait_for(lambda: victim.get("/load") != '{"server_load":0}', 10)
            victim.process.kill()
            killed, before = time.monotonic(), sum(map(served, survivors))
            check(wait_for(lambda: sum(map(served, survivors)) >= before + 300, 120), "with one killed, the other two go on")
            revived = stack.enter_context(serve(args, *SERVER_FLAGS.split(), port=victim.port))
            check(wait_for(lambda: served(revived), 60), "restarted, it gets requests again")
        finally:
            stop.set()
        outcomes = [outcome for client in clients for outcome in client.result()]
        later = [succeeded for sent, succeeded in outcomes if sent > killed]
        check(all(later), f"{sum(later)} of the {len(later)} requests sent after the kill succeeded")
        print(f"{sum(not succeeded for sent, succeeded in outcomes if sent <= killed)} sent before it failed")


if __name__ == "__main__":
    main()
