"""Where and how a stage runs. None of it is in a cache key."""

import shlex
from typing import Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from .settings import Settings

# What modeling/ does with a device, which `plan` has to know without torch.
HEAD_CHUNK = {"cpu": 2_000_000, "cuda": 256_000_000}  # logits that are computed at once
ZERO_BUCKET = 200_000_000  # gradients that are reduced at once, at most
VLLM_FROM_PARAMETERS = 20_000_000  # a smaller model is done before vLLM has started
# The MLPs of mixtures of experts are laid out differently from one `transformers` release to the next.
LIGER_ARCHITECTURES = {"llama", "mistral", "qwen2", "qwen3"}


class EngineResources(Settings):
    """What generates the samples. All but `kind` concern vLLM alone."""

    kind: Literal["auto", "local", "vllm"] = Field(
        default="auto",
        description="`local` is in-process. `auto` takes vLLM on a GPU, if it is found and knows the model.",
    )
    gpus: int = Field(
        default=0,
        ge=0,
        description="GPUs for the engine alone, on each machine. With 0, it takes turns on the trainer's.",
    )
    tensor_parallel: int = Field(default=1, ge=1, description="GPUs that share each replica of the model.")
    replicas: int | None = Field(
        default=None,
        ge=1,
        description="Copies of the model; by default as many as fill `gpus` or the trainer's, or else 1.",
    )
    gpu_memory: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Share of each GPU that vLLM takes: 0.85 by default, or 0.4 beside a trainer.",
    )
    python: str | None = Field(default=None, description="A Python that has vLLM; by default `LONGTHINK_VLLM_PYTHON`.")
    options: dict[str, JsonValue] = Field(default={}, description="Further arguments of vLLM's `EngineArgs`.")

    @model_validator(mode="after")
    def _replicas_fill_the_gpus(self) -> Self:
        if self.kind == "local" and self.needs_vllm:
            raise ValueError("`gpus`, `tensor_parallel` and `replicas` need vLLM. Remove them, or `kind: local`.")
        if self.gpus and self.gpus != self.tensor_parallel * (self.replicas or self.gpus // self.tensor_parallel):
            raise ValueError(f"`gpus` ({self.gpus}) has to be `tensor_parallel` times `replicas`.")
        return self

    @property
    def needs_vllm(self) -> bool:
        """Whether the in-process engine could not honour these settings."""
        return self.kind == "vllm" or self.gpus > 0 or self.tensor_parallel * (self.replicas or 1) > 1

    def memory_share(self, *, beside_trainer: bool) -> float:
        return self.gpu_memory or (0.4 if beside_trainer else 0.85)


class Resources(Settings):
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="`auto` takes a GPU where there is one.")
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto",
        description="Of the arithmetic; master weights are always fp32. `auto` takes bf16 where it is fast.",
    )
    ranks: int = Field(default=1, ge=1, description="Training processes, one per GPU. More than one needs DeepSpeed.")
    launcher: str | None = Field(
        default=None,
        description="The command that starts the ranks, such as `deepspeed --hostfile H`; by default torchrun, here.",
    )
    zero: Literal[1, 2, 3] | None = Field(
        default=None, description="DeepSpeed ZeRO stage; 3 by default on several ranks."
    )
    sequence_parallel: int = Field(
        default=1, ge=1, description="Ranks that share each sequence, by DeepSpeed's Ulysses."
    )
    offload: bool = Field(default=False, description="Keep ZeRO's optimizer state in host memory.")
    activation_checkpointing: bool = Field(default=False, description="Recompute activations, to save memory.")
    micro_batch_tokens: int = Field(default=1024, ge=1, description="Tokens in one forward and backward pass.")
    max_sequences: int = Field(default=128, ge=1, description="Responses that the engine decodes at once.")
    kv_cache_gb: float = Field(default=2.0, gt=0, description="Memory for the engine's KV cache.")
    threads: int | None = Field(
        default=None, ge=1, description="CPU threads per process; by default the cores are shared out."
    )
    engine: EngineResources = Field(
        default=EngineResources(), description="What generates the samples, and on which GPUs."
    )

    @field_validator("launcher")
    @classmethod
    def _is_a_command(cls, launcher: str | None) -> str | None:
        if launcher is not None and not shlex.split(launcher):  # which also refuses an open quote
            raise ValueError("It is empty. Name a command, or remove it.")
        return launcher

    def gpus(self, *, trains: bool) -> int:
        """How many GPUs a stage takes. The trainer's come first, and then the engine's own."""
        if trains:
            return self.ranks + self.engine.gpus
        return self.engine.gpus or self.engine.tensor_parallel * (self.engine.replicas or 1)


def zero_stage(resources: Resources) -> int | None:
    return resources.zero or (3 if resources.ranks > 1 else None)
