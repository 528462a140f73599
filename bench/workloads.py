"""The race's workloads, and the most that a machine could make of each."""

from dataclasses import dataclass
from typing import Any

# Jumar's flags for weights of so many bits.
QUANTIZATION = {16: [], 8: ["--quantization", "w8a8"], 4: ["--quantization", "w4a8"]}


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt: int
    output: int

    @property
    def context(self) -> int:
        """Room for one request, with some to spare."""
        return self.prompt + self.output + 64

    def score(self, first_token_seconds: float, next_token_seconds: float, output_rate: float) -> float:
        """Tokens a second: of all clients together, of a lone client's reply, or else of its prompt."""
        if self.clients > 1:
            return output_rate
        return 1 / next_token_seconds if self.output > 1 else self.prompt / first_token_seconds

    def score_batch(self, first_token_seconds: float, total_seconds: float) -> float:
        """The score when all clients start and finish together."""
        next_token_seconds = (total_seconds - first_token_seconds) / max(self.output - 1, 1)
        return self.score(first_token_seconds, next_token_seconds, self.clients * self.output / total_seconds)


WORKLOADS = {
    "decode": Workload(clients=1, requests=2, prompt=32, output=96),
    "prefill": Workload(clients=1, requests=3, prompt=1024, output=1),
    "serve": Workload(clients=16, requests=16, prompt=192, output=192),
    "long": Workload(clients=1, requests=1, prompt=4096, output=48),
    "crowd": Workload(clients=200, requests=200, prompt=64, output=64),
}


@dataclass(frozen=True)
class Machine:
    """Bytes and operations a second, as the kernel benchmark prints them but without the G."""

    bandwidth: float
    bf16: float
    int8: float


def ceiling(machine: Machine, config: dict[str, Any], bits: int, workload: Workload) -> float:
    """The score if matmuls, attention and the delta rule ran at the machine's limits, and scales and all else were free."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    experts, top_k = config.get("num_experts", 1), config.get("num_experts_per_tok", 1)
    delta_heads = config.get("linear_num_value_heads", 0)
    attending = layers // config.get("full_attention_interval", 4) if delta_heads else layers
    delta_keys = config.get("linear_num_key_heads", 0) * config.get("linear_key_head_dim", 0)
    delta_values = delta_heads * config.get("linear_value_head_dim", 0)
    state = (layers - attending) * delta_values * config.get("linear_key_head_dim", 0)
    # A hybrid's attention has a gate as wide as its queries.
    projections = attending * hidden * ((3 if delta_heads else 2) * queries + 2 * keys)
    projections += (layers - attending) * hidden * (2 * delta_keys + 3 * delta_values)
    mlp = 3 * hidden * config.get("moe_intermediate_size", config["intermediate_size"])
    head = hidden * config["vocab_size"]

    def step_seconds(new_tokens: int, mean_context: float) -> float:
        rows = workload.clients * new_tokens
        idle_share = (1 - top_k / experts) ** rows
        products = rows * (projections + layers * top_k * mlp) + workload.clients * head
        weights = projections + layers * experts * (1 - idle_share) * mlp + head
        peak = machine.bf16 if bits == 16 else machine.int8
        matmuls = max(2 * products / peak, weights * bits / 8 / machine.bandwidth)
        # Each cached token has a key and a value of two bytes a number.
        attention_products, cache_bytes = 2 * rows * queries, 4 * workload.clients * keys
        per_cached_token = max(2 * attention_products / machine.bf16, cache_bytes / machine.bandwidth)
        # Each number of the state takes three products for a row, and is read and written as four bytes.
        delta_rule = state * max(6 * rows / machine.bf16, 8 * workload.clients / machine.bandwidth)
        return matmuls + attending * mean_context * per_cached_token + delta_rule

    prefill = step_seconds(workload.prompt, workload.prompt / 2)
    decode = step_seconds(1, workload.prompt + workload.output / 2)
    return workload.score_batch(prefill, prefill + (workload.output - 1) * decode)
