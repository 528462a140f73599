"""Starts a server for the length of a measurement, and talks to it."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

JUMAR = Path(__file__).resolve().parents[1] / "target" / "release" / "jumar"
QUANTIZATION = {16: [], 8: ["--quantization", "w8a8"], 4: ["--quantization", "w4a8"]}
START_SECONDS = 1200

# The server is on loopback, so no proxy applies.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    start_seconds: float

    def post(self, route: str, **body: Any) -> Any:
        with self._open(route, body) as response:
            return json.load(response)

    def events(self, route: str, **body: Any) -> Iterator[Any]:
        """The events of a streamed reply, as they arrive."""
        with self._open(route, {**body, "stream": True}) as response:
            yield from (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))

    def _open(self, route: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return _opener.open(request, timeout=600)

    def peak_gigabytes(self) -> float:
        return peak_gigabytes(self.pid)


def peak_gigabytes(pid: int) -> float:
    """The most memory that a process has had resident."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024 / 1e9


def _healthy(url: str) -> bool:
    try:
        with _opener.open(url + "/health", timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def serve(command: Sequence[object]) -> Iterator[Server]:
    """Runs `command` with a free `--port`, and yields once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, words, start = f"http://127.0.0.1:{port}", [*map(str, command), "--port", str(port)], time.monotonic()
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(words, stdout=log, stderr=log)
        except OSError as error:
            raise SystemExit(f"cannot run {words[0]}: {error.strerror}. Build it first") from None
        try:
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() - start > START_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(words)} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.02)
            yield Server(url, process.pid, time.monotonic() - start)
        finally:
            process.kill()
            process.wait()
