#!/usr/bin/env python3
"""Has real agent clients complete a tool call through /v1/messages and /v1/responses, on loopback.

    pip install 'pydantic-ai-slim[anthropic,openai]' openai-agents
    scripts/agent_clients.py [--claude PATH] [--codex PATH]

The model is scripted: it thinks and calls a tool, and answers only once its prompt ends with the result that the tool
was to give. Claude Code and Codex CLI are tried if their programs are named. Each gets an empty home and none of your
variables, and every client's telemetry and tracing are off.
"""

import argparse
import asyncio
import json
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness import FIXTURE, PATIENCE, arguments, check, serve

KEY = "secret"
THOUGHT = "I need the tool."
ANSWER = "It snows in Oslo."
WIDTH = 128
VOCABULARY = 416
ONE = struct.pack("<f", 1.0)[2:]

# It ends with a cue that says how far the conversation has come. To keep the prompt short, it shows only what the server
# demands that a template show: the tools' names, the calls and their results.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{% for message in messages %}{% if message.role in ["assistant", "tool"] %}{{ message.content }}{% endif %}
{% for call in message.tool_calls or [] %}<tool_call>{{ call.function.name }}{% endfor %}{% endfor %}
{% set thought = messages | selectattr("reasoning", "eq", "THOUGHT") | list %}
{% set result = messages | selectattr("role", "eq", "tool") | map(attribute="content") | join %}
{% if not result %}<call>{% elif "snow" in result and thought %}<answer>{% else %}<lost>{% endif %}"""


def write_model(folder: Path, function: str, call_arguments: dict[str, str]) -> None:
    """A model whose layer adds nothing, so that each token alone decides the next."""
    call = json.dumps({"name": function, "arguments": call_arguments})
    chains = [
        ["<call>", "<think>", THOUGHT, "</think>", "<tool_call>", call, "</tool_call>", "<|im_end|>"],
        ["<answer>", ANSWER, "<|im_end|>"],
        ["<lost>", "The result or the thoughts did not come back.", "<|im_end|>"],
    ]
    shutil.copy(FIXTURE / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("THOUGHT", THOUGHT))
    tokenizer = json.loads((FIXTURE / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for piece in (piece for chain in chains for piece in chain):
        if all(token["content"] != piece for token in added):
            added.append({**added[-1], "id": added[-1]["id"] + 1, "content": piece})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    ids = {token["content"]: token["id"] for token in added}

    embedding, head = bytearray(2 * VOCABULARY * WIDTH), bytearray(2 * VOCABULARY * WIDTH)
    steps = [step for chain in chains for step in pairwise(chain)]
    for dimension, step in enumerate(steps):
        for matrix, piece in zip((embedding, head), step):
            at = 2 * (ids[piece] * WIDTH + dimension)
            # The head's are large, so that a client's temperature changes nothing.
            matrix[at : at + 2] = ONE if matrix is embedding else struct.pack("<f", 16.0)[2:]
    tensors = {"model.embed_tokens": bytes(embedding), "lm_head": bytes(head), "model.norm": ONE * WIDTH}
    for norm in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
        tensors[f"model.layers.0.{norm}"] = ONE * WIDTH
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
        tensors[f"model.layers.0.{name}_proj"] = bytes(2 * WIDTH * WIDTH)
    write_safetensors(folder / "model.safetensors", tensors)
    config = {
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16", "vocab_size": VOCABULARY,
        "hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": WIDTH, "num_hidden_layers": 1,
        "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 4096, "rope_theta": 1e6,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_safetensors(path: Path, tensors: dict[str, bytes]) -> None:
    header, start = {}, 0
    for name, data in tensors.items():
        rows = len(data) // (2 * WIDTH)
        shape = [WIDTH] if rows == 1 else [rows, WIDTH]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, start + len(data)]}
        start += len(data)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(tensors.values()))


@contextmanager
def scripted(args: argparse.Namespace, function: str, **call_arguments: str) -> Iterator[str]:
    """The address of a server whose model makes this call."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), function, call_arguments)
        own = argparse.Namespace(jumar=args.jumar, model=folder)
        flags = ["--api-key", KEY, "--device", "cpu", "--threads", "1", "--response-store-bytes", "8M"]
        with serve(own, *flags) as server:
            yield server.url


def weather(city: str) -> str:
    """The weather in a city."""
    return "snow" if city == "Oslo" else "unknown"


async def pydantic_ai(url: str) -> None:
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    models = {
        "Messages": AnthropicModel("m", provider=AnthropicProvider(base_url=url, api_key=KEY)),
        "Responses": OpenAIResponsesModel("m", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY)),
    }
    for api, model in models.items():
        agent = Agent(model, instructions="Be brief.", tools=[weather])
        check((await agent.run("Oslo?")).output == ANSWER, f"pydantic-ai, {api}")
        async with agent.run_stream("Oslo?") as run:
            check(await run.get_output() == ANSWER, f"pydantic-ai, {api}, streamed")


async def agents_sdk(url: str) -> None:
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIResponsesModel("m", AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY))
    agent = Agent(name="assistant", instructions="Be brief.", model=model, tools=[function_tool(weather)])
    check((await Runner.run(agent, "Oslo?")).final_output == ANSWER, "OpenAI Agents SDK")
    stored = await Runner.run(agent, "Oslo?", auto_previous_response_id=True)
    check(stored.final_output == ANSWER, "OpenAI Agents SDK, with previous_response_id")
    streamed = Runner.run_streamed(agent, "Oslo?")
    async for _ in streamed.stream_events():
        pass
    check(streamed.final_output == ANSWER, "OpenAI Agents SDK, streamed")


def answers(command: list[str], home: str, **variables: str) -> bool:
    """Whether a program that knows only these variables ends with the model's answer."""
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
    environment = {"HOME": home, "PATH": "/usr/bin:/bin", **variables}
    ended = subprocess.run(command, check=False, cwd=home, env=environment, **options)
    if ended.stdout.strip() != ANSWER:
        print(ended.stdout, ended.stderr, file=sys.stderr)
    return ended.stdout.strip() == ANSWER


def claude_code(args: argparse.Namespace, home: str, report: Path) -> None:
    with scripted(args, "Read", file_path=str(report)) as url:
        names = {f"ANTHROPIC_DEFAULT_{size}_MODEL": "m" for size in ("HAIKU", "SONNET", "OPUS")}
        server = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": "m", **names}
        server["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "131072"
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
        check(answers([args.claude, "--print", "Oslo?"], home, **server, **quiet), "Claude Code")


def codex(args: argparse.Namespace, home: str, report: Path) -> None:
    with scripted(args, "exec_command", cmd=f"cat {report}") as url:
        provider = f'{{name="Jumar", base_url="{url}/v1", env_key="JUMAR_KEY", wire_api="responses"}}'
        server = ['model="m"', 'model_provider="jumar"', 'web_search="disabled"', f"model_providers.jumar={provider}"]
        server.append("model_context_window=131072")
        quiet = ["analytics.enabled", "feedback.enabled", "features.plugins", "check_for_update_on_startup"]
        settings = [f"--config={setting}" for setting in server + [f"{name}=false" for name in quiet]]
        command = [args.codex, "exec", "--skip-git-repo-check", *settings, "Oslo?"]
        check(answers(command, home, JUMAR_KEY=KEY), "Codex CLI")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--claude", help="Claude Code's program")
    parser.add_argument("--codex", help="Codex CLI's program")
    args = parser.parse_args()
    with scripted(args, "weather", city="Oslo") as url:
        asyncio.run(pydantic_ai(url))
        asyncio.run(agents_sdk(url))
    for program, client in ((args.claude, claude_code), (args.codex, codex)):
        if program:
            with tempfile.TemporaryDirectory() as home:
                report = Path(home, "report.txt")
                report.write_text("snow\n")
                client(args, home, report)


if __name__ == "__main__":
    main()
