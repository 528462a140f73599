"""What the scripts that drive a server share: starting servers on loopback, and talking to them."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[1]
JUMAR = ROOT / "target/release/jumar"
FIXTURE = ROOT / "tests/fixtures/qwen3"
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
PATIENCE = 300
# For a model of real size, which may be quantised as it loads.
LONG_PATIENCE = 1200
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def arguments(description: str | None, model: str | Path = FIXTURE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jumar", default=str(JUMAR), help="the binary (%(default)s)")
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


def wait_for(condition: Callable[[], object], seconds: float = PATIENCE, pause: float = 0.1) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def peak_gigabytes(pid: int) -> float:
    """The most memory that a process has had resident."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024 / 1e9


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    patience: float = PATIENCE
    start_seconds: float = 0.0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        descriptor = self.output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def get(self, path: str) -> str:
        with DIRECT.open(self.url + path, timeout=self.patience) as answer:
            return answer.read().decode()

    def post(self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None) -> Any:
        with self._send(path, body, headers) as answer:
            return json.load(answer)

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The events of a streamed reply, as they arrive."""
        with self._send(path, {**body, "stream": True}) as answer:
            yield from (json.loads(line.removeprefix(b"data: ")) for line in answer if line.startswith(b"data: {"))

    def _send(self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None) -> Any:
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return DIRECT.open(request, timeout=self.patience)

    def metric(self, name: str, prefix: str = "vllm") -> float:
        lines = self.get("/metrics").splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(f"{prefix}:{name}{{")]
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
def started(command: list[str], port: int, variables: dict[str, str] | None = None) -> Iterator[Server]:
    """Runs a server until the block ends, and does not wait for it. `variables` are its whole environment."""
    with tempfile.TemporaryFile() as log:
        try:
            server = Server(port, subprocess.Popen(command, stdout=log, stderr=log, env=variables), log)
        except OSError as error:
            sys.exit(f"cannot run {command[0]}: {error.strerror}. Build it first")
        try:
            yield server
        finally:
            server.process.kill()
            server.process.wait()


@contextmanager
def running(command: list[str], port: int, health: str = "/health", patience: float = PATIENCE) -> Iterator[Server]:
    """Runs a server until the block ends. If the block fails, the end of the server's log is printed."""
    start = time.monotonic()
    with started(command, port) as server:
        server.patience = patience
        try:
            if not wait_for(lambda: server.answers(health), patience, pause=0.02):
                raise TimeoutError(f"{command[0]} never answered {health}")
            server.start_seconds = time.monotonic() - start
            yield server
        except BaseException:
            print(server.log()[-2000:], file=sys.stderr)
            raise


@contextmanager
def serve(args: argparse.Namespace, *flags: str, port: int | None = None) -> Iterator[Server]:
    """Runs `jumar serve` with the model under the name `m`."""
    port = port or free_port()
    with running([args.jumar, "serve", args.model, "--served-model-name", "m", "--port", str(port), *flags], port) as server:
        yield server


@contextmanager
def launch(command: Sequence[object]) -> Iterator[Server]:
    """Runs any server that takes `--port`, with a model of real size."""
    port = free_port()
    with running([*map(str, command), "--port", str(port)], port, patience=LONG_PATIENCE) as server:
        yield server
