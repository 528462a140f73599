"""Writes a checkpoint with random weights for a config of bench/models, and the same weights as GGUF for the peers.

Needs torch and transformers; for GGUF also sentencepiece, and a checkout of llama.cpp that has been built.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def write_checkpoint(config_folder: Path, tokenizer: str, out: Path) -> None:
    config = AutoConfig.from_pretrained(config_folder)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            # With a small embedding, every token would choose the same experts.
            large = "embed_tokens" in name and not config.tie_word_embeddings
            torch.nn.init.normal_(weight, std=3.0 if large else weight.shape[-1] ** -0.5)
    model.save_pretrained(out)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(out)


def write_ggufs(llama_cpp: Path, quantizer: Path, out: Path) -> None:
    source = out / "BF16.gguf"
    converter = llama_cpp / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, out, "--outtype", "bf16", "--outfile", source], check=True)
    for kind in ("F16", "Q8_0", "Q4_0"):
        # Without --pure the head would stay wider than the other weights.
        subprocess.run([quantizer, "--pure", source, out / f"{kind}.gguf", kind], check=True)
    subprocess.run([quantizer, source, out / "Q4_K_M.gguf", "Q4_K_M"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a folder with a config.json")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a folder or hub id")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's sources")
    parser.add_argument("--llama-quantize", type=Path, help="its binary [default: in build/bin of the sources]")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    write_checkpoint(options.config, options.tokenizer, options.out)
    if options.llama_cpp:
        quantizer = options.llama_quantize or options.llama_cpp / "build" / "bin" / "llama-quantize"
        write_ggufs(options.llama_cpp, quantizer, options.out)


if __name__ == "__main__":
    main()
