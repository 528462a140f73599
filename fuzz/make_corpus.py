#!/usr/bin/env python3
"""Fills fuzz/corpus with real files, from the repository and from any folders that are named."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

FUZZ = Path(__file__).resolve().parent
OWN_FOLDERS = [FUZZ.parent / "tests/fixtures", FUZZ.parent / "bench/models"]
PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp"}

# Larger inputs slow a fuzzer down more than they teach it.
MAX_BYTES = 32 << 10

# The first bytes of an input choose what the target does with the rest.
WHOLE_DOCUMENT = b"\x00"
WHOLE_PICTURE = b"\x08"
ROUTES = range(16)


def inputs(path: Path) -> Iterator[tuple[str, bytes]]:
    """The targets that can use a file, each with an input."""
    if path.name == "config.json":
        yield "config", b"\x00" + WHOLE_DOCUMENT + path.read_bytes()
    elif path.suffix in PICTURES:
        yield "picture", WHOLE_PICTURE + path.read_bytes()
    elif path.suffix == ".gbnf":
        yield "grammar", path.read_bytes()
    elif path.suffix == ".reply":
        yield "reply", path.read_bytes()
    elif path.suffix == ".jsonl":
        for line in path.read_bytes().splitlines():
            body = json.dumps(json.loads(line)["body"]).encode()
            for route in ROUTES:
                yield "request", bytes([route]) + WHOLE_DOCUMENT + body


def main() -> None:
    folders = OWN_FOLDERS + [Path(name) for name in sys.argv[1:]]
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    seeds = {(target, content) for path in files for target, content in inputs(path) if len(content) <= MAX_BYTES}
    for target, content in seeds:
        corpus = FUZZ / "corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        (corpus / hashlib.sha1(content).hexdigest()).write_bytes(content)
    for target, count in sorted(Counter(target for target, _ in seeds).items()):
        print(f"{target}: {count} inputs")


if __name__ == "__main__":
    main()
