"""Times Jumar and its peers on one model folder, one contender after another on the same cores.

Servers are loaded by `jumar bench`. OpenVINO runs in a process of its own, with no HTTP and greedy sampling.
"""

import argparse
import csv
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from workloads import QUANTIZATION, WORKLOADS, Machine, Workload, ceiling

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import JUMAR, launch, peak_gigabytes

# OpenVINO reads the last of each.
GGUF_TYPES = {16: ["BF16", "F16"], 8: ["Q8_0"], 4: ["Q4_0"]}


class Run(NamedTuple):
    tokens_per_second: float
    start_seconds: float
    peak_gigabytes: float


def time_server(options: argparse.Namespace, command: Sequence[object], workload: Workload) -> Run:
    with launch(command) as server, tempfile.TemporaryDirectory() as scratch:
        server.post("/v1/completions", {"prompt": list(range(40)), "max_tokens": 4})
        table = Path(scratch, "table.csv")
        load = [options.jumar, "bench", "--base-url", server.url, "--tokenizer", options.tokenizer or options.model]
        load += ["--endpoint", "completions", "--concurrency", workload.clients, "--num-prompts", workload.requests]
        load += ["--random-input-len", workload.prompt, "--random-output-len", workload.output]
        load += ["--random-range-ratio", 0, "--temperature", 0.6, "--top-k", 20, "--top-p", 0.95, "--output", table]
        finished = subprocess.run(list(map(str, load)), capture_output=True, text=True, check=False)
        if finished.returncode:
            raise SystemExit(finished.stderr)
        (row,) = csv.DictReader(table.read_text().splitlines())
        first, following = (float(row[name]) / 1000 for name in ("ttft_mean_ms", "tpot_mean_ms"))
        score = workload.score(first, following, float(row["output_tokens_per_s"]))
        return Run(score, server.start_seconds, peak_gigabytes(server.process.pid))


def jumar_command(options: argparse.Namespace, bits: int, workload: Workload) -> list[object]:
    model = [options.model / f"{options.gguf}.gguf"] if options.gguf else [options.model, *QUANTIZATION[bits]]
    command = [options.jumar, "serve", *model, "--no-enable-prefix-caching"]
    command += ["--max-num-seqs", workload.clients, "--max-model-len", workload.context]
    if not options.gguf and not any(options.model.glob("*.safetensors")):
        command += ["--load-format", "dummy"]
    if options.tokenizer:
        command += ["--tokenizer", options.tokenizer]
    return command


def llama_cpp_command(server: Path, gguf: Path, workload: Workload) -> list[object]:
    return [*shared_flags(server, gguf, workload), "--no-cache-prompt"]


def shared_flags(server: Path, gguf: Path, workload: Workload) -> list[object]:
    """What llama.cpp and its fork both take."""
    command = [server, "--model", gguf, "--threads", len(os.sched_getaffinity(0)), "--cache-ram", 0, "--log-disable"]
    return [*command, "--parallel", workload.clients, "--ctx-size", workload.clients * workload.context]


def time_jumar(options: argparse.Namespace, bits: int, workload: Workload) -> Run:
    return time_server(options, jumar_command(options, bits, workload), workload)


def time_llama_cpp(options: argparse.Namespace, gguf: Path, workload: Workload) -> Run:
    return time_server(options, llama_cpp_command(options.llama_server, gguf, workload), workload)


def time_ik(options: argparse.Namespace, gguf: Path, workload: Workload) -> Run:
    # With several clients, its flash attention fails an assertion.
    tuning = ["--run-time-repack", "--flash-attn", "on" if workload.clients == 1 else "off"]
    return time_server(options, [*shared_flags(options.ik_server, gguf, workload), *tuning], workload)


def time_openvino(gguf: Path, workload: Workload) -> Run:
    with multiprocessing.Pool(1) as pool:
        return pool.apply(run_openvino, (gguf, workload))


def run_openvino(gguf: Path, workload: Workload) -> Run:
    import numpy as np
    import openvino
    import openvino_genai

    scheduling = openvino_genai.SchedulerConfig()
    scheduling.cache_size = 2
    scheduling.max_num_batched_tokens = 1024
    start = time.monotonic()
    pipeline = openvino_genai.ContinuousBatchingPipeline(gguf, scheduling, "CPU")
    start_seconds = time.monotonic() - start

    durations = []
    # The first is a warm-up.
    for seed, tokens in enumerate([2, 1, workload.output]):
        ids = np.random.default_rng(seed).integers(10_000, size=(workload.clients, 1, workload.prompt))
        limit = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        start = time.monotonic()
        pipeline.generate([openvino.Tensor(prompt) for prompt in ids], [limit] * workload.clients)
        durations.append(time.monotonic() - start)
    return Run(workload.score_batch(durations[1], durations[2]), start_seconds, peak_gigabytes(os.getpid()))


def contenders(options: argparse.Namespace, bits: int) -> dict[str, Callable[[Workload], Run]]:
    files = [options.model / f"{name}.gguf" for name in ([options.gguf] if options.gguf else GGUF_TYPES[bits])]
    field: dict[str, Callable[[Workload], Run]] = {"jumar": partial(time_jumar, options, bits)}
    if options.llama_server:
        field |= {f"llama.cpp {file.stem}": partial(time_llama_cpp, options, file) for file in files}
    if options.ik_server:
        field |= {f"ik {file.stem}": partial(time_ik, options, file) for file in files}
    if options.openvino:
        field["openvino"] = partial(time_openvino, files[-1])
    return field


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from make_model.py, or one with only a config.json")
    parser.add_argument("--tokenizer", help="a folder or hub id, if the model has no tokenizer")
    parser.add_argument("--bits", nargs="+", type=int, choices=QUANTIZATION, default=list(QUANTIZATION))
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=["decode", "prefill", "serve"])
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, help="each contender keeps its best")
    parser.add_argument("--jumar", type=Path, default=JUMAR, help="the binary")
    parser.add_argument("--llama-server", type=Path, help="race this binary of llama.cpp")
    parser.add_argument("--ik-server", type=Path, help="race this binary of ik_llama.cpp")
    parser.add_argument("--gguf", choices=["Q4_K_M"], help="all read this one file, which counts as 4 bits")
    parser.add_argument("--openvino", action="store_true", help="race the Python package openvino-genai")
    limits = ("GB_PER_S", "BF16", "INT8")
    parser.add_argument("--machine", nargs=3, type=float, metavar=limits, help="from the kernel benchmark's first line")
    options = parser.parse_args()
    if not (options.model / "config.json").is_file():
        parser.error(f"{options.model} has no config.json")
    return options


def main() -> None:
    options = parse_options()
    config = json.loads((options.model / "config.json").read_text(encoding="utf-8-sig"))
    machine = Machine(*(1e9 * limit for limit in options.machine)) if options.machine else None
    print("bits work    contender       tokens/s  ceiling  start s  peak GB")
    for bits in [4] if options.gguf else options.bits:
        for name in options.work:
            field, workload = contenders(options, bits), WORKLOADS[name]
            rounds = [[run(workload) for run in field.values()] for _ in range(options.rounds)]
            for who, runs in zip(field, zip(*rounds, strict=True), strict=True):
                rate, start, memory = max(runs)
                share = f"{rate / ceiling(machine, config, bits, workload):.0%}" if machine else "-"
                print(f"{bits:4} {name:8}{who:15}{rate:9.1f}{share:>9}{start:9.1f}{memory:9.2f}", flush=True)


if __name__ == "__main__":
    main()
