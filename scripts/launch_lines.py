#!/usr/bin/env python3
"""Runs the launch lines of vllm-ascend's Qwen tutorials on the CANN emulator, and counts those that pass.

    cargo build --release -p jumar-server -p cann-emulator
    scripts/launch_lines.py [FILTER...]

Each recipe of launch_lines.toml gets a tiny stand-in for its model, and all its processes run on loopback. It passes if
every server answers, shows the features that its line asks for, and warns of nothing but tuning that has no counterpart.
The script fails if a recipe does not end as that file says.
"""

import argparse
import base64
import json
import os
import re
import sys
import tempfile
import time
import tomllib
import urllib.error
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from harness import ROOT, Server, free_port, started, wait_for
from stand_ins import FAMILIES, FIXTURES, StandIn

# Each family's chip, and how many of them the tutorials' hosts have.
HOSTS = {
    "A2": ("Ascend910B3", 8),
    "A3": ("Ascend910_9382", 16),
    "950": ("Ascend950DT_9582", 8),
    "310P": ("Ascend310P3", 8),
}

# The settings that may have no effect. They tune vLLM's processes, kernels and scheduler, and turn on nothing that a
# client could see.
TUNING = """
    --trust-remote-code --distributed-executor-backend --api-server-count --safetensors-load-strategy
    --mamba-ssm-cache-dtype --no-disable-hybrid-kv-cache-manager
    ascend_compilation_config enable_fused_mc2 pa_shape_list recompute_scheduler_enable enforce_eager
    engine_id kv_buffer_device kv_connector_extra_config kv_connector_module_path
    OMP_NUM_THREADS OMP_PROC_BIND PYTORCH_NPU_ALLOC_CONF TASK_QUEUE_ENABLE DYNAMIC_EPLB
    GLOO_SOCKET_IFNAME TP_SOCKET_IFNAME
    VLLM_USE_V1 VLLM_ASCEND_ENABLE_FUSED_MC2 VLLM_ASCEND_BALANCE_SCHEDULING VLLM_TORCH_PROFILER_WITH_STACK
    VLLM_ENGINE_READY_TIMEOUT_S VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_RPC_TIMEOUT
"""
# The other warnings that drop no feature.
HARMLESS = (
    # These come of emulated NPUs on loopback.
    "runs without CPU binding",
    "Only decoders on this host",
    # These ask for what is so anyway.
    "all replicas are on this host",
    "a step has no more sequences than that",
    # Replicas that share no experts have nothing to exchange.
    "this server is one replica",
    "makes this server independent",
    # The cache is still transferred.
    "is pulled from here, not pushed",
)
# A recipe with this warning is counted apart.
CONVERTED = "so they were converted"

PASSES, PASSES_CONVERTED, FAILS = "passes", "passes with converted weights", "fails"

# It fills a block, so that the prefix cache has something to keep.
LONG_TEXT = "0123456789" * 14
PICTURE = "data:image/png;base64," + base64.b64encode((FIXTURES / "pictures/rgb.png").read_bytes()).decode()
RERANK_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


class Failure(Exception):
    """Why a recipe does not pass."""


def demand(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


@dataclass
class Line:
    flags: list[str]
    variables: dict[str, str]

    @staticmethod
    def of(entry: dict[str, Any], **names: object) -> "Line":
        flags = [Template(word).safe_substitute(names) for word in entry["flags"].split()]
        return Line(flags, dict(variable.split("=", 1) for variable in entry.get("variables", "").split()))

    def value(self, flag: str, default: str = "") -> str:
        """The last value of a flag, in either of its spellings."""
        values = [after for word, after in zip(self.flags, self.flags[1:]) if word.replace("_", "-") == flag]
        return values[-1] if values else default

    def size(self, kind: str) -> int:
        return int(self.value(f"--{kind}-parallel-size", "1"))

    @property
    def role(self) -> str:
        return json.loads(self.value("--kv-transfer-config", "{}")).get("kv_role", "")


@dataclass
class Process:
    line: Line
    server: Server
    # Where the emulator notes each call to CANN.
    calls: Path

    @property
    def serves(self) -> bool:
        return "--headless" not in self.line.flags

    def count(self, metric: str) -> float:
        prefix, name = metric.split(":")
        return self.server.metric(f"{name}_total", prefix)


def write_models(recipe: dict[str, Any], folder: Path) -> None:
    lines = [Line.of(entry) for entry in recipe["line"]]
    shards = max(line.size("tensor") for line in lines)
    ranks = max(line.size("tensor") * line.size("data") for line in lines)
    model = StandIn(FAMILIES[recipe["family"]], shards, ranks)
    model.write(folder / "model", recipe["weights"])
    if any("$head" in entry["flags"] for entry in recipe["line"]):
        model.write_eagle3(folder / "head")
    (folder / "template").write_text(RERANK_TEMPLATE)


def start(args: argparse.Namespace, recipe: dict[str, Any], folder: Path, stack: ExitStack) -> list[Process]:
    chip, devices = HOSTS[recipe["npu"]]
    files = {name: folder / name for name in ("model", "head", "template")}
    processes: list[Process] = []
    # Producers are one cluster, and consumers another.
    links: dict[str, int] = {}
    for entry in recipe["line"]:
        link = links.setdefault(Line.of(entry).role, free_port())
        for rank in entry.get("ranks", [0]):
            port = free_port()
            line = Line.of(entry, port=port, link=link, rank=rank, **files)
            visible = line.variables.get("ASCEND_RT_VISIBLE_DEVICES")
            calls = folder / f"calls-{len(processes)}"
            variables = {name: os.environ[name] for name in ("PATH", "HOME", "XDG_CACHE_HOME") if name in os.environ}
            variables |= line.variables | {
                "HF_HUB_OFFLINE": "1",
                "JUMAR_CLUSTER_KEY": "launch-lines",
                "CANN_EMULATOR_SOC": chip,
                "CANN_EMULATOR_DEVICES": str(len(visible.split(",")) if visible else devices),
                "CANN_EMULATOR_MEMORY_MIB": "4096",
                "CANN_EMULATOR_CALL_LOG": str(calls),
            }
            command = [args.jumar, "serve", str(files["model"]), *line.flags]
            command += ["--device", "ascend", "--cann-library", args.emulator]
            if "--port" not in line.flags:
                command += ["--port", str(port)]
            processes.append(Process(line, stack.enter_context(started(command, port, variables)), calls))
    return processes


def have_started(processes: list[Process]) -> bool:
    for server in (process.server for process in processes):
        if server.process.poll() is not None:
            raise Failure(" ".join(server.log().rsplit("error: ", 1)[-1].split()))
    return all(re.search(" INFO (serving|joined the leader)", process.server.log()) for process in processes)


def check_log(process: Process) -> None:
    line, log = process.line, process.server.log()
    for warning in re.findall(r" WARN (.*)", log):
        setting = re.search(r"(\S+) has no effect here", warning)
        is_tuning = setting and setting[1] in TUNING.split()
        demand(is_tuning or any(words in warning for words in (*HARMLESS, CONVERTED)), f"it warns: {warning}")
    shares_experts = "--enable-expert-parallel" in line.flags
    # Without shared experts, a replica with a port of its own is a server by itself.
    replicas = 1 if "--data-parallel-rank" in line.flags and not shares_experts else line.size("data")
    ranks = f"tp {line.size('tensor')} x pp {line.size('pipeline')} x dp {replicas}"
    layout = f"{ranks}, expert parallelism {'on' if shares_experts else 'off'}"
    demand(layout in log, f"the log does not say: {layout}")


def check_calls(process: Process, recipe: dict[str, Any], calls_at_start: int) -> None:
    """The self-check makes calls of every kind, so only those after the start show how requests are served."""
    calls = process.calls.read_text()
    replays = "aclmdlRIExecuteAsync" in calls[calls_at_start:]
    demand(replays or "--enforce-eager" in process.line.flags, "no graph was replayed")
    demand("Quant" in calls or recipe["weights"] == "floats", "no quantised operator ran")


def chat(process: Process, content: Any, replica: int | None = None, **fields: Any) -> Any:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6, "ignore_eos": True} | fields
    headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
    return process.server.post("/v1/chat/completions", body, headers)


def with_picture(text: str) -> list[dict[str, Any]]:
    return [{"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "text", "text": text}]


def check_model_card(process: Process) -> None:
    card = json.loads(process.server.get("/v1/models"))["data"][0]
    for flag, key in (("--served-model-name", "id"), ("--max-model-len", "max_model_len")):
        demand(process.line.value(flag, str(card[key])) == str(card[key]), f"the model's {key} is {card[key]}")


def check_generation(process: Process, content: Any) -> None:
    line = process.line
    for replica in range(1 if "--data-parallel-rank" in line.flags else line.size("data")):
        reply = chat(process, content, replica, logprobs=True)
        demand(len(reply["choices"][0]["logprobs"]["content"]) == 6, f"replica {replica} gave a short reply")
    if not isinstance(content, str):
        demand(process.count("jumar:pictures_encoded"), "no picture was encoded")
    if "--speculative-config" in line.flags:
        demand(process.count("vllm:spec_decode_num_draft_tokens"), "nothing was drafted")
    if "--no-enable-prefix-caching" in line.flags:
        demand(not process.count("vllm:prefix_cache_queries"), "the prefix cache is on")
    else:
        for _ in range(2):
            chat(process, LONG_TEXT, 0, max_tokens=1)
        demand(process.count("vllm:prefix_cache_hits"), "the prefix cache had no hit")


def check_transfer(producer: Process, consumer: Process, content: Any) -> None:
    handover = chat(producer, content, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]
    usage = chat(consumer, content, kv_transfer_params=handover)["usage"]
    fetched = consumer.count("jumar:kv_transfer_tokens")
    demand(fetched == usage["prompt_tokens"] - 1, f"{fetched} of {usage['prompt_tokens']} tokens were transferred")


def check_pooling(process: Process, sees: bool) -> None:
    post = process.server.post
    if "SequenceClassification" in process.line.value("--hf-overrides"):
        scores = post("/v1/rerank", {"query": "a", "documents": ["b", "c"]})["results"]
        demand(len({score["relevance_score"] for score in scores}) == 2, "two documents have one score")
        pictured = "/v1/rerank", {"query": "a", "documents": [{"content": with_picture("b")}]}
    else:
        vectors = post("/v1/embeddings", {"input": ["b", "c"]})["data"]
        demand(vectors[0]["embedding"] != vectors[1]["embedding"], "two texts have one vector")
        pictured = "/v1/embeddings", {"messages": [{"role": "user", "content": with_picture("b")}]}
    if sees:
        try:
            post(*pictured)
        except urllib.error.HTTPError as error:
            raise Failure(f"texts are served, but a picture is refused with {error.code}") from error


def check(recipe: dict[str, Any], processes: list[Process], patience: float) -> None:
    demand(wait_for(lambda: have_started(processes), patience), "it has not started in time")
    calls_at_start = [process.calls.stat().st_size for process in processes]
    sees = FAMILIES[recipe["family"]].tower
    content = with_picture("Hi") if sees else "Hi"
    servers = [process for process in processes if process.serves]
    producers = [process for process in servers if process.line.role == "kv_producer"]
    for index, process in enumerate(servers):
        check_model_card(process)
        if process.line.value("--runner") == "pooling":
            check_pooling(process, sees)
            continue
        check_generation(process, content)
        if process.line.role == "kv_consumer":
            check_transfer(producers[index % len(producers)], process, content)
    for process, calls in zip(processes, calls_at_start):
        check_log(process)
        check_calls(process, recipe, calls)


def run(args: argparse.Namespace, recipe: dict[str, Any]) -> tuple[str, str]:
    """The recipe's verdict, and why it fails if it does."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_models(recipe, Path(folder))
        processes = start(args, recipe, Path(folder), stack)
        try:
            check(recipe, processes, args.patience)
        except urllib.error.HTTPError as error:
            return FAILS, f"{error}: {error.read().decode()}"
        except (Failure, OSError) as error:
            return FAILS, str(error)
        finally:
            for process in processes if args.logs else []:
                print(*process.line.flags, "\n", process.server.log(), file=sys.stderr)
        is_converted = any(CONVERTED in process.server.log() for process in processes)
    return PASSES_CONVERTED if is_converted else PASSES, ""


def title(recipe: dict[str, Any]) -> str:
    places = ",".join(str(entry["at"]) for entry in recipe["line"])
    return f"{recipe['page']}:{places} {recipe['npu']} {recipe['weights']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", help="run the recipes whose title has one of these, such as 310P")
    parser.add_argument("--jumar", default=str(ROOT / "target/release/jumar"), help="the binary (%(default)s)")
    parser.add_argument("--emulator", help="the library (libcann_emulator.so beside the binary)")
    parser.add_argument("--patience", type=float, default=600, help="seconds for a recipe to start (%(default)s)")
    parser.add_argument("--logs", action="store_true", help="print each process's log")
    args = parser.parse_args()
    args.emulator = args.emulator or str(Path(args.jumar).with_name("libcann_emulator.so"))

    recipes = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["recipe"]
    recipes = [recipe for recipe in recipes if any(word in title(recipe) for word in args.filters or [""])]
    lines: Counter[str] = Counter()
    surprises = []
    for recipe in recipes:
        began = time.monotonic()
        verdict, reason = run(args, recipe)
        print(f"{title(recipe)} ({time.monotonic() - began:.0f} s) {verdict}{reason and ': '}{reason}", flush=True)
        lines[verdict] += len(recipe["line"])
        is_foreseen = recipe["fails"] in reason if "fails" in recipe else verdict != FAILS
        if not is_foreseen:
            surprises.append(title(recipe))
    passed = lines.total() - lines[FAILS]
    print(f"{passed} of {lines.total()} lines pass, {lines[PASSES_CONVERTED]} of them with converted weights")
    if surprises or not recipes:
        sys.exit(f"FAILED: not as launch_lines.toml says: {'; '.join(surprises) or 'no recipe has such a title'}")


if __name__ == "__main__":
    main()
