"""Times a vision tower of the size in Qwen3-VL-2B on one picture, in Jumar and in transformers, with random weights.

    python bench/tower.py --threads 2 --sides 512 1024

Jumar's time is that of a request with the picture, less that of a request with as many tokens of text. It includes
decoding the picture, and that of transformers does not. Needs torch, transformers and pillow.
"""

import argparse
import base64
import io
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import JUMAR, Server, launch, peak_gigabytes

CONFIG = Path(__file__).resolve().parent / "models" / "vision"
TOKENIZER = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "qwen3" / "tokenizer.json"
MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = "{{ messages[0].content if messages[0].content is string }}"
PATCH, TILE = 16, 32


def write_model(folder: Path) -> None:
    shutil.copy(CONFIG / "config.json", folder)
    tokenizer = json.loads(TOKENIZER.read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": added[-1]["id"] + 1 + index, "content": mark} for index, mark in enumerate(MARKS)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def jumar_seconds(server: Server, side: int) -> float:
    """Every picture and every text is new, so nothing is cached."""
    file = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.randbytes(3 * side * side)).save(file, "bmp")
    url = "data:image/bmp;base64," + base64.b64encode(file.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    text = random.choices(range(256), k=(side // TILE) ** 2 + 2)
    with_picture = seconds(lambda: server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1}))
    return with_picture - seconds(lambda: server.post("/v1/completions", {"prompt": text, "max_tokens": 1}))


def transformers_seconds(side: int, dtype: torch.dtype, repeats: int) -> float:
    tower = AutoModel.from_config(AutoConfig.from_pretrained(CONFIG).vision_config, dtype=dtype).eval()
    grid = torch.tensor([[1, side // PATCH, side // PATCH]])
    pixels = torch.rand(int(grid.prod()), 3 * 2 * PATCH**2, dtype=dtype) * 2 - 1
    with torch.inference_mode():
        return min(seconds(partial(tower, pixels, grid)) for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jumar", type=Path, default=JUMAR)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--sides", type=int, nargs="+", default=[1024], help="of square pictures, in rising order")
    parser.add_argument("--repeats", type=int, default=2, help="the quickest counts")
    parser.add_argument("--dtypes", nargs="*", default=["float32"], help="for transformers, such as bfloat16")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        flags = ["--load-format", "dummy", "--device", "cpu", "--threads", options.threads]
        with launch([options.jumar, "serve", folder, *flags]) as server:
            loaded = peak_gigabytes(server.process.pid)
            for side in options.sides:
                ours = min(jumar_seconds(server, side) for _ in range(options.repeats))
                grown = peak_gigabytes(server.process.pid) - loaded
                print(f"{side} x {side}: Jumar {ours:.2f} s, and {grown:.2f} GB more than when loaded", flush=True)
                for dtype in options.dtypes:
                    theirs = transformers_seconds(side, getattr(torch, dtype), options.repeats)
                    print(f"  transformers in {dtype} {theirs:.2f} s, which is {theirs / ours:.2f} times as long")


if __name__ == "__main__":
    main()
