"""Where and how a stage runs. None of it is in a cache key."""

from typing import Literal

from pydantic import Field

from .settings import Settings


class Resources(Settings):
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes a GPU where there is one.")
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="Of the arithmetic; master weights are always fp32. `auto` takes bf16 where it is fast."
    )
    ranks: int = Field(1, ge=1, description="Training processes, one per GPU. More than one needs DeepSpeed.")
    zero: Literal[1, 2, 3] | None = Field(None, description="DeepSpeed ZeRO stage; 3 by default on several ranks.")
    offload: bool = Field(False, description="Keep ZeRO's optimizer state in host memory.")
    activation_checkpointing: bool = Field(False, description="Recompute activations, to save memory.")
    micro_batch_tokens: int = Field(1024, ge=1, description="Tokens in one forward and backward pass.")
    max_sequences: int = Field(128, ge=1, description="Responses that the engine decodes at once.")
    kv_cache_gb: float = Field(2.0, gt=0, description="Memory for the engine's KV cache.")
    threads: int | None = Field(None, ge=1, description="CPU threads per process; by default the cores are shared out.")
