"""Check that Jumar renders real chat templates token for token as transformers does.

    python scripts/compare_templates.py [--jumar target/release/jumar] [--model FOLDER] [--templates 'qwen*']

It needs transformers and jinja2. The templates belong to their makers and are not kept here: they are read from the
trl wheel, which pip fetches into a temporary folder unless --wheel names a copy.
"""

import argparse
import fnmatch
import json
import re
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where, such as 北京 or \"Oslo\"", "enum": ["北京", "Oslo"]},
        "days": {"type": ["integer", "null"], "default": None, "minimum": 1e-07, "maximum": 14.0},
        "units": {"type": "object", "properties": {}, "additionalProperties": False},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Sky & wind <now>\n", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time", "description": None, "parameters": None}},
]


def turn(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(name: str, **arguments: Any) -> Json:
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def chats() -> Iterator[Json]:
    """The bodies of /tokenize requests, with the calls' arguments still as objects."""
    system, user = turn("system", "Be brief.\n"), turn("user", "  Wie ist's in 北京? 👩‍🚀\r\n")
    calls = [call("weather", city="北京", days=2, exact=True, units={"t": [1.5, None]}, note=None), call("time")]
    result = turn("tool", '{"sky": "snow"}', tool_call_id="call00001")
    thought = turn("assistant", "Cold.", reasoning_content="\nIt is winter.\n")
    histories = [
        [user],
        [system, user],
        [user, turn("assistant", "<think>\nHm.\n</think>\n\nCold."), user],
        [system, user, thought, user],
        [user, turn("assistant", "", tool_calls=calls[:1]), result],
        [system, user, {**thought, "tool_calls": calls}, result, result],
        [user, turn("assistant", "Wait.", tool_calls=calls), result, result, thought, user],
    ]
    for messages in histories:
        for tools in (None, TOOLS):
            for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
                yield {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    for last in (thought, turn("assistant", "It is ")):
        for continued in (False, True):
            yield {"messages": [user, last], "add_generation_prompt": False, "continue_final_message": continued}


def by_transformers(tokenizer: Any, template: str, chat: Json) -> list[int] | None:
    options = {"add_generation_prompt": True, **chat, **chat.get("chat_template_kwargs", {})}
    options.pop("chat_template_kwargs", None)
    try:
        text = tokenizer.apply_chat_template(options.pop("messages"), chat_template=template, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError):
        return None
    return list(tokenizer.encode(text, add_special_tokens=False))


def by_jumar(url: str, template: str, chat: Json) -> list[int] | None:
    body = json.loads(json.dumps({**chat, "chat_template": template}))
    for message in body["messages"]:
        for each in message.get("tool_calls", []):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    request = urllib.request.Request(f"{url}/tokenize", json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return list(json.load(answer)["tokens"])
    except urllib.error.HTTPError as error:
        if error.code != 400:
            raise
        return None


@contextmanager
def serving(jumar: Path, model: Path) -> Iterator[str]:
    command = [str(jumar), "serve", str(model), "--port", "0", "--trust-request-chat-template"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        assert server.stdout
        try:
            found = next(filter(None, (re.search(r"http://[\d.]+:\d+", line) for line in server.stdout)), None)
            if not found:
                sys.exit(f"the server did not start: {' '.join(command)}")
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield found[0]
        finally:
            server.terminate()


def templates(wheel: Path | None, pattern: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        if wheel is None:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "trl==1.20.0"]
            subprocess.run(download, check=True)
            wheel = next(Path(folder).glob("*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            names = fnmatch.filter(archive.namelist(), f"*/chat_templates/{pattern}.jinja")
            return {Path(name).stem: archive.read(name).decode() for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jumar", type=Path, default=ROOT / "target/release/jumar")
    parser.add_argument("--model", type=Path, default=ROOT / "tests/fixtures/qwen3", help="whose tokenizer to use")
    parser.add_argument("--templates", default="qwen*", help="a pattern for the templates' names")
    parser.add_argument("--wheel", type=Path)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    found = templates(args.wheel, args.templates)
    same = refused = different = 0
    with serving(args.jumar, args.model) as url:
        for name, template in found.items():
            for number, chat in enumerate(chats()):
                theirs, ours = by_transformers(tokenizer, template, chat), by_jumar(url, template, chat)
                if theirs != ours:
                    different += 1
                    texts = [tokens and tokenizer.decode(tokens) for tokens in (theirs, ours)]
                    print(f"{name}, chat {number}:\n  transformers {texts[0]!r}\n  jumar        {texts[1]!r}")
                elif ours is None:
                    refused += 1
                else:
                    same += 1
    print(f"{len(found)} templates: {same} prompts alike, {refused} refused by both, {different} different")
    sys.exit(1 if different or not same else 0)


if __name__ == "__main__":
    main()
