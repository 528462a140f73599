"""Measures what quantising costs: perplexity on Python's documentation, through the logprobs API."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from workloads import QUANTIZATION

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness import JUMAR, Server, launch

WINDOWS, WINDOW = 8, 512
MANUAL = Path(__file__).resolve().parents[1] / "docs"


def perplexity(server: Server) -> float:
    text = "\n".join(topics.values())[: 10 * WINDOWS * WINDOW]
    tokens = server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    logprobs = []
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        body = {"prompt": tokens[start : start + WINDOW], "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = server.post("/v1/completions", body)
        # Nothing predicts a window's first token.
        logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-statistics.fmean(logprobs))


def bits_a_weight(folder: Path) -> float:
    """The mean width of a folder's quantised weights, with 16 bits for each scale, as the CPU keeps them."""
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    widths = {target: group["weights"]["num_bits"] for group in groups for target in group["targets"]}
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        shapes |= {name: tensor["shape"] for name, tensor in header.items() if "shape" in tensor}
    weights = bits = 0
    for module in (name.removesuffix(".weight_scale") for name in shapes if name.endswith(".weight_scale")):
        width = widths.get(module, widths["Linear"])
        # A tied head has neither form: it shares the embedding's numbers.
        count = math.prod(shapes.get(f"{module}.weight", [0]))
        count += math.prod(shapes.get(f"{module}.weight_packed", [0])) * 32 // width
        if count:
            weights += count
            bits += count * width + 16 * math.prod(shapes[f"{module}.weight_scale"])
    return bits / weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--jumar", type=Path, default=JUMAR, help="the binary")
    parser.add_argument("--calibration", type=Path, help="a text to calibrate on [default: the manual]")
    options = parser.parse_args()

    def score(*arguments: object) -> float:
        with launch([options.jumar, "serve", *arguments]) as server:
            return perplexity(server)

    exact = score(options.model)
    print(f"{'floats':16} {exact:7.3f}", flush=True)
    for cache in ("int16", "int8"):
        found = score(options.model, "--kv-cache-dtype", cache)
        print(f"{cache + ' cache':16} {found:7.3f} {found / exact - 1:+7.2%}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        manual = Path(scratch) / "manual.txt"
        manual.write_bytes(b"\n".join(page.read_bytes() for page in sorted(MANUAL.glob("*.md"))))
        calibrated = [*QUANTIZATION[4], "--calibration", str(options.calibration or manual)]
        for name, flags in {"w8a8": QUANTIZATION[8], "w4a8": QUANTIZATION[4], "w4a8, calibrated": calibrated}.items():
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([options.jumar, "quantize", options.model, folder, *flags], check=True)
                found = score(folder)
                bits = bits_a_weight(Path(folder))
            print(f"{name:16} {found:7.3f} {found / exact - 1:+7.2%} at {bits:.2f} bits a weight", flush=True)


if __name__ == "__main__":
    main()
