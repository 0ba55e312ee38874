"""Where and how a stage runs. None of it is in a cache key."""

import shlex
from typing import Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from .limits import MOST_IN_BATCH, MOST_PROCESSES, MOST_SECONDS, MOST_TOKENS
from .settings import Settings

# Constants of modeling/ that `plan` has to know without importing torch.
HEAD_CHUNK = {"cpu": 2_000_000, "cuda": 256_000_000}  # logits that are computed at once
HEAD_KEPT = {"cpu": 52_000_000, "cuda": 0}  # logits that wait for the backward pass, which computes the rest again
ZERO_BUCKET = 200_000_000  # gradients that are reduced at once, at most
ZERO_KEPT_SHARE, ZERO_KEPT_MOST = 1 / 16, 1_000_000_000  # weights that ZeRO-3 leaves gathered for their next use
USABLE_MEMORY = 0.92  # of a device; the rest is left for what the allocator cannot reuse
VLLM_FROM_PARAMETERS = 20_000_000  # a smaller model is done before vLLM has started
# The MLPs of mixtures of experts are laid out differently from one `transformers` release to the next.
FUSED_ARCHITECTURES = {"llama", "mistral", "qwen2", "qwen3"}
_SMALLEST_SHARE, _UNPLANNED_SHARE, _LARGEST_SHARE = 0.05, 0.4, 0.85  # of a GPU, for vLLM


class EngineResources(Settings):
    """What generates the samples. All but `kind` concern vLLM alone."""

    kind: Literal["auto", "local", "vllm"] = Field(
        default="auto",
        description="`local` is in-process. `auto` takes vLLM on a GPU, if it is found and knows the model.",
    )
    gpus: int = Field(
        default=0,
        ge=0,
        le=MOST_PROCESSES,
        description="The engine has this many GPUs to itself, on each machine. With 0, it shares the trainer's.",
    )
    tensor_parallel: int = Field(
        default=1, ge=1, le=MOST_PROCESSES, description="Each replica of the model is split over this many GPUs."
    )
    replicas: int | None = Field(
        default=None,
        ge=1,
        le=MOST_PROCESSES,
        description="Each machine runs this many copies of the model: by default as many as fill `gpus` or the "
        "trainer's GPUs, or else 1.",
    )
    gpu_memory: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="vLLM takes this share of each GPU: by default all that `reserved_gb` leaves, up to 0.85.",
    )
    reserved_gb: float | None = Field(
        default=None,
        ge=0,
        le=1_000_000,
        description="vLLM leaves this many GB of each GPU to the trainer, judges and reward models. By default the "
        "memory plan says how many.",
    )
    python: str | None = Field(
        default=None,
        description="vLLM runs under this Python: by default `LONGTHINK_VLLM_PYTHON`, or the one from bootstrap.py.",
    )
    stall_minutes: float = Field(
        default=5,
        gt=0,
        le=MOST_SECONDS // 60,
        description="The stage fails if a replica that has work is silent for this long. Loading weights may take "
        "twice as long, and starting six times.",
    )
    options: dict[str, JsonValue] = Field(default={}, description="These are passed on to vLLM's `EngineArgs`.")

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

    def memory_share(self, gpu_bytes: int, *, beside_trainer: bool) -> float:
        """Return the share that vLLM takes of each GPU of this size."""
        if self.gpu_memory:
            return self.gpu_memory
        if self.reserved_gb is None:  # there is no plan: the stage was called directly, or its model's size is unknown
            return _UNPLANNED_SHARE if beside_trainer else _LARGEST_SHARE
        left = USABLE_MEMORY - self.reserved_gb * 1e9 / gpu_bytes
        return min(max(left, _SMALLEST_SHARE), _LARGEST_SHARE)


class Resources(Settings):
    """The devices, processes and memory that a stage uses."""

    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="`auto` takes a GPU where there is one.")
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto",
        description="The arithmetic has this precision, and master weights are always fp32. `auto` takes bf16 where it "
        "is fast.",
    )
    ranks: int = Field(
        default=1,
        ge=1,
        le=MOST_PROCESSES,
        description="This many processes train, one per GPU. More than one needs DeepSpeed.",
    )
    launcher: str | None = Field(
        default=None,
        description="This command starts the ranks, as `deepspeed --hostfile H` would. By default torchrun starts them "
        "on this machine.",
    )
    zero: Literal[1, 2, 3] | None = Field(
        default=None, description="DeepSpeed shards at this ZeRO stage, which is 3 by default on several ranks."
    )
    sequence_parallel: int = Field(
        default=1,
        ge=1,
        le=MOST_PROCESSES,
        description="Each sequence is split over this many ranks, by DeepSpeed's Ulysses.",
    )
    offload: bool = Field(default=False, description="Keep ZeRO's optimizer state in host memory.")
    offload_while_sampling: bool = Field(
        default=False,
        description="In RL, move the trainer's weights and optimizer to host memory while the engine samples. It has "
        "no effect if the engine has `gpus` of its own.",
    )
    activation_checkpointing: bool = Field(default=False, description="Recompute activations, to save memory.")
    micro_batch_tokens: int = Field(
        default=1024,
        ge=1,
        le=10 * MOST_TOKENS,
        description="A micro-batch holds this many tokens, or one longer sequence.",
    )
    max_sequences: int = Field(
        default=128, ge=1, le=MOST_IN_BATCH, description="Each replica decodes at most this many responses at once."
    )
    kv_cache_gb: float = Field(
        default=2.0,
        gt=0,
        le=1_000_000,
        description="The KV cache takes at most this many GB. vLLM on a GPU ignores it.",
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=MOST_PROCESSES,
        description="Each process uses this many CPU threads; by default the cores are shared out.",
    )
    engine: EngineResources = Field(
        default=EngineResources(), description="This says what generates the samples, and on which GPUs."
    )

    @field_validator("launcher")
    @classmethod
    def _is_a_command(cls, launcher: str | None) -> str | None:
        if launcher is not None and not shlex.split(launcher):  # which also refuses an open quote
            raise ValueError("It is empty. Name a command, or remove it.")
        return launcher

    @property
    def trainer_makes_room(self) -> bool:
        """Whether the trainer's state is off its device while the engine samples."""
        return self.offload_while_sampling and not self.engine.gpus

    def gpus(self, *, trains: bool) -> int:
        """Count the GPUs that a stage takes. The trainer's come first, and then the engine's own."""
        if trains:
            return self.ranks + self.engine.gpus
        return self.engine.gpus or self.engine.tensor_parallel * (self.engine.replicas or 1)


def zero_stage(resources: Resources) -> int | None:
    """Return the ZeRO stage to train at, or None for plain torch."""
    return resources.zero or (3 if resources.ranks > 1 else None)
