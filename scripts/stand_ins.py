"""Writes tiny checkpoints with random weights, in a real model's family and format, that split over enough ranks."""

import json
import math
import random
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import ROOT

FIXTURES = ROOT / "tests/fixtures"
HIDDEN = 64
VOCABULARY = 384
# The heads have the real models' widths, since those decide which operators an NPU takes.
DELTA_HEAD = 128
TOWER = 72
# No rank's share may cut one of MX's groups.
GROUP = 32

Shapes = dict[str, list[int]]
# A safetensors type, a shape and the bytes.
Stored = tuple[str, list[int], bytes]


@dataclass(frozen=True)
class Family:
    architecture: str
    context: int = 262144
    experts: bool = False
    hybrid: bool = False
    tower: bool = False
    biases: bool = False


FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", 32768, biases=True),
    "qwen3": Family("Qwen3ForCausalLM", 40960),
    "qwen3-moe": Family("Qwen3MoeForCausalLM", 40960, experts=True),
    "qwen3-coder": Family("Qwen3MoeForCausalLM", experts=True),
    "qwen3-next": Family("Qwen3NextForCausalLM", experts=True, hybrid=True),
    "qwen3-vl": Family("Qwen3VLForConditionalGeneration", tower=True),
    "qwen3-vl-moe": Family("Qwen3VLMoeForConditionalGeneration", experts=True, tower=True),
    "qwen3.5": Family("Qwen3_5ForConditionalGeneration", hybrid=True, tower=True),
    "qwen3.5-moe": Family("Qwen3_5MoeForConditionalGeneration", experts=True, hybrid=True, tower=True),
    "qwen3.5-moe-text": Family("Qwen3_5MoeForCausalLM", experts=True, hybrid=True),
    # Jumar refuses these by name, so their stand-ins have nothing else of theirs.
    "qwen2-reward": Family("Qwen2ForRewardModel"),
    "qwen2.5-vl": Family("Qwen2_5_VLForConditionalGeneration"),
    "qwen3-asr": Family("Qwen3ASRForConditionalGeneration"),
    "qwen3-omni": Family("Qwen3OmniMoeForConditionalGeneration"),
}

# ModelSlim's scheme for the projections of attention and delta nets, and that for MLPs and experts.
SCHEMES = {
    "floats": ("FLOAT", "FLOAT"),
    "w8a8": ("W8A8", "W8A8_DYNAMIC"),
    "w8a8sc": ("W8A8SC", "W8A8SC"),
    "w4a4": ("W8A8_DYNAMIC", "W4A4_DYNAMIC"),
    "mxfp8": ("W8A8_MXFP8", "W8A8_MXFP8"),
    "mxfp4": ("W8A8_MXFP8", "W4A4_MXFP4"),
}


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def norms(*names: str, width: int = HIDDEN) -> Shapes:
    return {f"{name}.weight": [width] for name in names}


def biased(**modules: list[int]) -> Shapes:
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def mlp(width: int) -> Shapes:
    return {"gate_proj.weight": [width, HIDDEN], "up_proj.weight": [width, HIDDEN], "down_proj.weight": [HIDDEN, width]}


def tower(deepstack: bool) -> Shapes:
    def merger(normed: int) -> Shapes:
        return biased(norm=[normed], linear_fc1=[4 * TOWER, 4 * TOWER], linear_fc2=[HIDDEN, 4 * TOWER])

    block = biased(norm1=[TOWER], norm2=[TOWER])
    block |= under("attn", biased(qkv=[3 * TOWER, TOWER], proj=[TOWER, TOWER]))
    block |= under("mlp", biased(linear_fc1=[32, TOWER], linear_fc2=[TOWER, 32]))
    shapes = under("patch_embed", biased(proj=[TOWER, 3, 2, 4, 4])) | {"pos_embed.weight": [25, TOWER]}
    shapes |= under("blocks.0", block) | under("merger", merger(TOWER))
    return shapes | (under("deepstack_merger_list.0", merger(4 * TOWER)) if deepstack else {})


@dataclass
class StandIn:
    """A model of two layers."""

    family: Family
    # The most ranks that split a layer, and the most that share its experts.
    shards: int
    ranks: int

    def __post_init__(self) -> None:
        self.heads = 2 * self.shards
        self.kv_heads = min(2, self.shards)
        self.head = 256 if self.family.hybrid else 128
        self.width = GROUP * self.shards
        self.experts = max(4, self.ranks)
        self.expert_width = GROUP * min(2, self.shards)

    def config(self) -> dict[str, Any]:
        family = self.family
        text: dict[str, Any] = {
            "dtype": "bfloat16",
            "eos_token_id": 370,
            "vocab_size": VOCABULARY,
            "hidden_size": HIDDEN,
            "intermediate_size": self.width,
            "num_hidden_layers": 2,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head,
            "max_position_embeddings": family.context,
            "tie_word_embeddings": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        }
        if family.experts:
            text |= {"num_experts": self.experts, "num_experts_per_tok": 2, "moe_intermediate_size": self.expert_width}
        if family.hybrid:
            text["layer_types"] = ["linear_attention", "full_attention"]
            text["rope_parameters"]["partial_rotary_factor"] = 0.25
            text |= {"linear_conv_kernel_dim": 4, "shared_expert_intermediate_size": self.width}
            for kind in ("key", "value"):
                text |= {f"linear_{kind}_head_dim": DELTA_HEAD, f"linear_num_{kind}_heads": self.shards}
        if not family.tower:
            return text | {"architectures": [family.architecture]}
        text["rope_parameters"]["mrope_section"] = [11, 11, 10] if family.hybrid else [24, 20, 20]
        config = json.loads((FIXTURES / "vision/qwen3.5/config.json").read_text())
        del config["model_type"]
        config["vision_config"]["deepstack_visual_indexes"] = [] if family.hybrid else [0]
        return config | {"architectures": [family.architecture], "text_config": text, "tie_word_embeddings": False}

    def attention(self, inputs: int = HIDDEN) -> Shapes:
        queries, keys = self.heads * self.head, self.kv_heads * self.head
        gated = 2 * queries if self.family.hybrid else queries
        outputs = {"q_proj": gated, "k_proj": keys, "v_proj": keys}
        shapes = {f"{name}.weight": [rows, inputs] for name, rows in outputs.items()}
        return under("self_attn", shapes | {"o_proj.weight": [HIDDEN, queries]})

    def delta_net(self) -> Shapes:
        heads, width = self.shards, self.shards * DELTA_HEAD
        if "Next" in self.family.architecture:
            outputs = {"qkvz": 4 * width, "ba": 2 * heads}
        else:
            outputs = {"qkv": 3 * width, "z": width, "a": heads, "b": heads}
        shapes = {f"in_proj_{name}.weight": [rows, HIDDEN] for name, rows in outputs.items()}
        shapes |= {"A_log": [heads], "dt_bias": [heads], "conv1d.weight": [3 * width, 1, 4]}
        return under("linear_attn", shapes | {"out_proj.weight": [HIDDEN, width]} | norms("norm", width=DELTA_HEAD))

    def layer(self, recurrent: bool) -> Shapes:
        shapes = norms("input_layernorm", "post_attention_layernorm")
        if recurrent:
            shapes |= self.delta_net()
        elif self.family.biases:
            shapes |= self.attention()
            shapes |= {f"self_attn.{it}_proj.bias": shapes[f"self_attn.{it}_proj.weight"][:1] for it in "qkv"}
        else:
            shapes |= self.attention() | norms("self_attn.q_norm", "self_attn.k_norm", width=self.head)
        if not self.family.experts:
            return shapes | under("mlp", mlp(self.width))
        shapes["mlp.gate.weight"] = [self.experts, HIDDEN]
        for expert in range(self.experts):
            shapes |= under(f"mlp.experts.{expert}", mlp(self.expert_width))
        if self.family.hybrid:
            shapes |= under("mlp.shared_expert", mlp(self.width)) | {"mlp.shared_expert_gate.weight": [1, HIDDEN]}
        return shapes

    def shapes(self) -> Shapes:
        body = {"embed_tokens.weight": [VOCABULARY, HIDDEN]} | norms("norm")
        body |= under("layers.0", self.layer(self.family.hybrid)) | under("layers.1", self.layer(False))
        shapes = under("model.language_model" if self.family.tower else "model", body)
        shapes["lm_head.weight"] = [VOCABULARY, HIDDEN]
        if self.family.tower:
            shapes |= under("model.visual", tower(deepstack=not self.family.hybrid))
        if self.family.hybrid:
            head = norms("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden") | {"fc.weight": [HIDDEN, 2 * HIDDEN]}
            shapes |= under("mtp", head | under("layers.0", self.layer(False)))
        return shapes

    def predictable(self) -> dict[str, Stored]:
        """Tensors with which a token mostly decides the next, and a hybrid's MTP head guesses from it alone."""
        outputs = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
        quiet = {name: floats(name, shape, 1 / 32) for name, shape in self.shapes().items() if name.endswith(outputs)}
        embedding = [bfloat16(float(row == column)) for row in range(HIDDEN) for column in range(2 * HIDDEN)]
        return quiet | {"mtp.fc.weight": ("BF16", [HIDDEN, 2 * HIDDEN], b"".join(embedding))}

    def write(self, folder: Path, weights: str, replaced: dict[str, Stored] | None = None) -> None:
        tensors: dict[str, Stored] = {}
        description = {}
        for name, shape in self.shapes().items():
            description[name] = scheme_of(name, weights)
            tensors |= stored(name, shape, description[name])
        save(folder, self.config(), tensors | (replaced or {}))
        if weights != "floats":
            (folder / "quant_model_description.json").write_text(json.dumps(description))
        write_tokenizer(folder)
        if self.family.tower:
            shutil.copy(FIXTURES / "vision/qwen3.5/preprocessor_config.json", folder)

    def write_eagle3(self, folder: Path) -> None:
        layer = norms("hidden_norm", "input_layernorm", "post_attention_layernorm")
        layer |= self.attention(2 * HIDDEN) | under("mlp", mlp(self.width))
        shapes = under("midlayer", layer) | norms("norm")
        shapes |= {"fc.weight": [HIDDEN, 2 * HIDDEN], "lm_head.weight": [VOCABULARY, HIDDEN]}
        config = StandIn(Family("LlamaForCausalLMEagle3"), self.shards, self.ranks).config()
        config |= {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0, 1]}
        save(folder, config, {name: floats(name, shape) for name, shape in shapes.items()})


def write_tokenizer(folder: Path) -> None:
    """The fixtures' own, with the two answers of a reranker as further tokens."""
    tokenizer = json.loads((FIXTURES / "pictures/tokenizer.json").read_bytes())
    added = tokenizer["added_tokens"]
    for answer in ("no", "yes"):
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": answer, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for file in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(FIXTURES / "pictures" / file, folder)


def scheme_of(name: str, weights: str) -> str:
    is_projection = name.endswith(("_proj.weight", "_qkv.weight", "_qkvz.weight", "_z.weight"))
    if not is_projection or name.startswith("mtp."):
        return "FLOAT"
    return SCHEMES[weights][".mlp." in name]


def drawn(name: str, count: int, values: list[bytes]) -> bytes:
    return b"".join(random.Random(name).choices(values, k=count))


def bfloat16(number: float) -> bytes:
    return struct.pack("<f", number)[2:]


def floats(name: str, shape: list[int], gain: float = 1) -> Stored:
    """A vector is about 1, and a matrix changes the size of what it multiplies by about `gain`."""
    steps = [gain * step / 8 for step in range(-12, 13)]
    numbers = [step / math.sqrt(math.prod(shape[1:])) if shape[1:] else 1 + step / 8 for step in steps]
    return "BF16", shape, drawn(name, math.prod(shape), [bfloat16(number) for number in numbers])


def stored(name: str, shape: list[int], scheme: str) -> dict[str, Stored]:
    """The tensors in which ModelSlim keeps a weight."""
    if scheme == "FLOAT":
        return {name: floats(name, shape)}
    module = name.removesuffix("weight")
    rows, columns = shape

    def numbers(kind: str, width: int, values: list[int]) -> Stored:
        return kind, [rows, width], drawn(name, rows * width, [bytes([value % 256]) for value in values])

    def constant(count: int, value: float) -> Stored:
        return "F32", [count], count * struct.pack("<f", value)

    def scale(largest: int) -> float:
        return 2 / (largest * math.sqrt(columns))

    def exponents(largest: int) -> Stored:
        return numbers("U8", columns // GROUP, [127 + round(math.log2(scale(largest)))])

    if scheme == "W8A8_MXFP8":
        weight = numbers("F8_E4M3", columns, [sign | size for sign in (0, 0x80) for size in range(0x60, 0x7F)])
        return {name: weight, module + "weight_scale": exponents(448)}
    if scheme == "W4A4_MXFP4":
        return {name: numbers("U8", columns // 2, list(range(256))), module + "weight_scale": exponents(6)}
    largest = 7 if scheme.startswith("W4") else 127
    tensors = {name: numbers("I8", columns, list(range(-largest, largest + 1)))}
    if scheme.endswith("DYNAMIC"):
        return tensors | {module + "weight_scale": constant(rows, scale(largest))}
    input_scale = 1 / 32
    tensors |= {module + "input_scale": constant(1, input_scale), module + "input_offset": constant(1, 0)}
    return tensors | {module + "deq_scale": constant(rows, input_scale * scale(largest))}


def save(folder: Path, config: dict[str, Any], tensors: dict[str, Stored]) -> None:
    header, end = {}, 0
    for name, (kind, shape, data) in tensors.items():
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    body = b"".join(data for _, _, data in tensors.values())
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)
