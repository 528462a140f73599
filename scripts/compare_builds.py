#!/usr/bin/env python3
"""Shows that a change to the code's shape has changed nothing else, by comparing two builds on every fixture.

    scripts/compare_builds.py OLD_BINARY NEW_BINARY

It compares the log-probabilities on the CPU bit for bit, on one rank and on several; the plans that `jumar plan`
prints; and the CANN calls that each thread makes on the emulator. It fails if any of them differ.
"""

import argparse
import difflib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import FIXTURE, ROOT, free_port, running

FIXTURES = FIXTURE.parent
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
SOCS = ("Ascend910B3", "Ascend910_9382", "Ascend950PR_9579", "Ascend310P3")

# With a fixed number of tokens in a step, no step's size depends on the clock.
SMALL = "--max-model-len 512 --num-gpu-blocks-override 32 --max-num-seqs 4 --max-num-batched-tokens 64"
SIDE_STREAMS = "--multi-stream on --prefetch on"
FLASHCOMM = "--tensor-parallel-size 2 --flashcomm on"
SHARED_EXPERTS = "--tensor-parallel-size 2 --data-parallel-size 2 --enable-expert-parallel"
LAYOUTS = ("--enforce-eager", SIDE_STREAMS, FLASHCOMM, "--tensor-parallel-size 8", SHARED_EXPERTS)

# A thread repeats these for as long as it has to wait.
WAITS = ("Synchronize", "Query", "aclGetRecentErrMsg")


@dataclass(frozen=True)
class Case:
    observe: Callable[["Case", "Bench"], list[str]]
    fixture: str
    flags: str
    soc: str = ""

    def __str__(self) -> str:
        return " ".join(f"{self.observe.__name__} {self.fixture} {self.soc} {self.flags}".split())


@dataclass
class Bench:
    """One build, and a folder with one fixture."""

    jumar: Path
    emulator: Path
    model: Path


def plans(case: Case, bench: Bench) -> list[str]:
    """A refusal counts as a plan too, so both builds must refuse the same layouts in the same words."""
    device = ["--soc", case.soc] if case.soc else ["--device-memory", "1000000000"]
    command = [str(bench.jumar), "plan", str(bench.model), *device, *case.flags.split()]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    return (run.stdout if run.returncode == 0 else run.stderr).splitlines()


def numbers(case: Case, bench: Bench) -> list[str]:
    return score(bench, [], f"--device cpu --threads 2 {case.flags}".split())


def calls(case: Case, bench: Bench) -> list[str]:
    """Each thread's calls in order. Threads start in any order, so their lists are sorted."""
    log = bench.model / "calls.log"
    log.unlink(missing_ok=True)
    variables = [f"CANN_EMULATOR_SOC={case.soc}", f"CANN_EMULATOR_CALL_LOG={log}"]
    scores = score(bench, variables, ["--device", "ascend", "--cann-library", str(bench.emulator), *case.flags.split()])
    threads: dict[str, list[str]] = defaultdict(list)
    for line in log.read_text().splitlines():
        thread, symbol = line.split()
        if not any(word in symbol for word in WAITS):
            threads[thread].append(symbol)
    return scores + [line for symbols in sorted(threads.values()) for line in ["a thread", *symbols]]


def score(bench: Bench, variables: list[str], flags: list[str]) -> list[str]:
    """The exact log-probabilities of the fixture's prompt and of a reply, and then of a reply from the prefix cache."""
    port = free_port()
    command = ["env", *variables, str(bench.jumar), "serve", str(bench.model), "--port", str(port), *SMALL.split()]
    prompt = json.loads((bench.model / "expected.json").read_text())["prompt"]
    request = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    lines = []
    with running(command + flags, port) as server:
        for echo in (True, False):
            logprobs = server.post("/v1/completions", request | {"echo": echo})["choices"][0]["logprobs"]
            lines += [float(logprob).hex() for logprob in logprobs["token_logprobs"] if logprob is not None]
    if len(lines) != len(prompt) - 1 + 2 * request["max_tokens"]:
        sys.exit(f"{bench.jumar} gave {len(lines)} log-probabilities for a prompt of {len(prompt)} tokens")
    return lines


def cases() -> Iterator[Case]:
    for expected in sorted(FIXTURES.rglob("expected.json")):
        if "logprobs" not in json.loads(expected.read_text()):
            continue
        fixture = str(expected.parent.relative_to(FIXTURES))
        heads = json.loads((expected.parent / "config.json").read_text())["num_attention_heads"]
        for flags in ("", f"--tensor-parallel-size {2 if heads % 2 == 0 else 3}"):
            yield Case(numbers, fixture, flags)
        for flags in ("", *LAYOUTS):
            yield Case(plans, fixture, flags)
            yield Case(plans, fixture, flags, SOCS[0])
    for fixture in ("qwen3", "qwen3-moe"):
        for flags in LAYOUTS:
            yield Case(numbers, fixture, flags)
        for soc in SOCS:
            yield Case(plans, fixture, "--quantization w4a8", soc)
            yield Case(calls, fixture, "", soc)
    yield Case(calls, "qwen3", "--enforce-eager", SOCS[0])
    yield Case(calls, "qwen3-moe", f"{FLASHCOMM} --enable-expert-parallel", SOCS[0])
    yield Case(calls, "quantized/modelslim-static-moe", "", SOCS[0])


def remembered(case: Case, bench: Bench, notes: Path) -> list[str]:
    """What a build does in a case. It is run only if `notes` does not hold the answer."""
    status = bench.jumar.stat()
    key = f"{case} {bench.jumar} {status.st_size} {status.st_mtime_ns}"
    note = notes / hashlib.sha256(key.encode()).hexdigest()
    if not note.exists():
        note.write_text("\n".join(case.observe(case, bench)))
    return note.read_text().splitlines()


def differences(case: Case, args: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(shutil.copytree(FIXTURES / case.fixture, Path(scratch) / "model"))
        for name in TOKENIZER:
            shutil.copy(FIXTURE / name, model)
        old = remembered(case, Bench(args.old, args.emulator, model), args.notes or Path(scratch))
        new = case.observe(case, Bench(args.new, args.emulator, model))
    return [] if old == new else list(difflib.unified_diff(old, new, "old", "new", lineterm="", n=1))


def main() -> int:
    def absolute(path: str) -> Path:
        return Path(path).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=absolute, help="the binary before the change")
    parser.add_argument("new", type=absolute, help="the binary after it")
    parser.add_argument("--emulator", type=absolute, default=ROOT / "target/debug/libcann_emulator.so")
    parser.add_argument("--only", default="", help="run only the cases with these words in their name")
    parser.add_argument("--notes", type=absolute, help="a folder that keeps the old build's answers for the next run")
    args = parser.parse_args()
    if args.notes:
        args.notes.mkdir(parents=True, exist_ok=True)

    chosen = [case for case in cases() if args.only in str(case)]
    if not chosen:
        sys.exit("no case has that in its name")
    different = 0
    for case in chosen:
        if lines := differences(case, args):
            different += 1
            print(f"DIFFERENT  {case}", *lines[:20], sep="\n    ", flush=True)
    print(f"{len(chosen) - different} of {len(chosen)} cases are the same")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
