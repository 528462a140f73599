"""What the scripts that drive a server share: starting servers on loopback, and talking to them."""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FIXTURE = ROOT / "tests/fixtures/qwen3"
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
PATIENCE = 300
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def arguments(description: str | None, model: str | Path = FIXTURE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jumar", default=str(ROOT / "target/release/jumar"), help="the binary (%(default)s)")
    parser.add_argument("--model", default=str(model), help="a folder or hub id (%(default)s)")
    return parser


def check(condition: object, claim: str) -> None:
    """Prints a claim that holds, and ends the script at one that does not."""
    if not condition:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition: Callable[[], object], seconds: float = PATIENCE) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def get(self, path: str) -> str:
        with DIRECT.open(self.url + path, timeout=PATIENCE) as answer:
            return answer.read().decode()

    def post(self, path: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with DIRECT.open(request, timeout=PATIENCE) as answer:
            return json.load(answer)

    def metric(self, name: str) -> float:
        lines = self.get("/metrics").splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]
        if not values:
            raise KeyError(name)
        return sum(values)

    def answers(self, path: str) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.process.args!r} exited with {self.process.returncode}")
        try:
            self.get(path)
        except OSError:
            return False
        return True


@contextmanager
def running(command: list[str], port: int, health: str = "/health") -> Iterator[Server]:
    """Runs a server until the block ends. If the block fails, the end of the server's log is printed."""
    with tempfile.TemporaryFile() as log:
        server = Server(port, subprocess.Popen(command, stdout=log, stderr=log))
        try:
            if not wait_for(lambda: server.answers(health)):
                raise TimeoutError(f"{command[0]} never answered {health}")
            yield server
        except BaseException:
            log.seek(0)
            print(log.read()[-2000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            server.process.kill()
            server.process.wait()


@contextmanager
def serve(args: argparse.Namespace, *flags: str, port: int | None = None) -> Iterator[Server]:
    """Runs `jumar serve` with the model under the name `m`."""
    port = port or free_port()
    with running([args.jumar, "serve", args.model, "--served-model-name", "m", "--port", str(port), *flags], port) as server:
        yield server
