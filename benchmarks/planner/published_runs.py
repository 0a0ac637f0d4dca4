"""Published runs of Llama 3 on H100s, as their sources report them.

- "Table N": torchtitan, benchmarks/llama3_h100_202412_torchtitan.md (December 2024). Its rows with context
  parallelism are left out. It does not give the number of micro-batches, so this takes torchtitan's default
  of the time, the pipeline's size.
- "Async TP": torchtitan, benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md (June 2025), without its rows
  for row-wise FP8.
- "Llama 3": The Llama 3 Herd of Models, arXiv:2407.21783, table 4 and section 3.3.2.
"""

from dataclasses import dataclass
from typing import Any

from lightning_dp.cli.plan.quantities import Layout

_SHAPES = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64), "405B": (126, 16384, 53248, 128)}


def llama_config(model: str) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    common = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128_256}
    return common | dict(zip(names, _SHAPES[model], strict=True))


@dataclass(frozen=True)
class Run:
    source: str
    model: str
    layout: Layout
    techniques: str
    """Any of "compile", "fp8" and "async" tensor parallelism, and "full" or "selective" recomputation."""
    batch_size: int
    """The samples in a micro-batch."""
    tokens_per_second: float
    """Of one GPU."""
    reserved_gib: float | None = None
    micro_batches: int = 1
    sequence_length: int = 8192
    is_fitted: bool = False
    """Whether the constants are fitted on it. The other runs judge them."""

    @property
    def ranks(self) -> int:
        return self.layout.data * self.layout.tensor * self.layout.pipeline

    def uses(self, technique: str) -> bool:
        return technique in self.techniques.split()


def _tokens_per_second(tflops: float) -> float:
    """The paper reports model FLOPs as PaLM counts them: 6 a parameter, and 12 a layer, width and token."""
    return tflops * 1e12 / (6 * 405e9 + 12 * 126 * 16384 * 8192)


_NODE, _2D, _SMALL_2D = Layout(1, 8), Layout(1, 32, 8), Layout(1, 8, 8)
_1F1B, _INTERLEAVED = Layout(1, 8, 8, 8, "1f1b"), Layout(1, 8, 8, 8, "interleaved")
_ALL = "full compile fp8 async"
RUNS = [
    Run("Table 1", "8B", _NODE, "selective", 2, 5762, 82.4, is_fitted=True),
    Run("Table 1", "8B", _NODE, "selective compile", 2, 6667, 77.0, is_fitted=True),
    Run("Table 1", "8B", _NODE, "selective compile fp8", 2, 8532, 76.8, is_fitted=True),
    Run("Async TP", "70B", _2D, "full compile", 16, 597.3, is_fitted=True),
    Run("Async TP", "70B", _2D, "full compile async", 16, 652.4, is_fitted=True),
    Run("Async TP", "70B", _2D, "full compile fp8", 16, 809.8, is_fitted=True),
    Run("Async TP", "70B", _2D, _ALL, 16, 942.4, is_fitted=True),
    Run("Table 2", "8B", _NODE, "full compile fp8", 1, 3890, 83.9, sequence_length=32768),
    Run("Table 3", "8B", Layout(1, 128), "selective", 2, 5605, 67.0),
    Run("Table 3", "8B", Layout(1, 128), "selective compile", 2, 6514, 62.0),
    Run("Table 3", "8B", Layout(1, 128), "selective compile fp8", 2, 8380, 61.8),
    Run("Async TP", "8B", _SMALL_2D, "selective compile", 12, 4378),
    Run("Async TP", "8B", _SMALL_2D, "selective compile async", 12, 4809.4),
    Run("Async TP", "8B", _SMALL_2D, "selective compile fp8", 12, 5078.1),
    Run("Async TP", "8B", _SMALL_2D, "selective compile fp8 async", 12, 5570.1),
    Run("Table 4", "70B", _2D, "full compile fp8", 16, 829, 71.9),
    Run("Table 4", "70B", _2D, _ALL, 16, 876, 67.6),
    Run("Table 5", "405B", _1F1B, _ALL, 4, 100, 82.5, micro_batches=8),
    Run("Table 5", "405B", _INTERLEAVED, _ALL, 4, 128, 72.7, micro_batches=8),
    Run("Table 6", "405B", _1F1B, _ALL, 1, 76, 75.3, micro_batches=8, sequence_length=32768),
    # The paper's kernels are its own, and count as compiled.
    Run(
        "Llama 3",
        "405B",
        Layout(1, 64, 8, 16, "interleaved"),
        "compile",
        1,
        _tokens_per_second(430),
        None,
        32,
    ),
    Run(
        "Llama 3",
        "405B",
        Layout(1, 128, 8, 16, "interleaved"),
        "compile",
        1,
        _tokens_per_second(400),
        None,
        16,
    ),
]
