"""What one device holds while a stage runs, counted from the tensors that modeling/ and training/ keep."""

import math
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

from ...core.resources import (
    FUSED_ARCHITECTURES,
    HEAD_CHUNK,
    HEAD_KEPT,
    USABLE_MEMORY,
    VLLM_FROM_PARAMETERS,
    ZERO_BUCKET,
    ZERO_KEPT_MOST,
    ZERO_KEPT_SHARE,
    Resources,
    zero_stage,
)
from ...infra.versions import default_vllm_python
from .devices import Device
from .model_shape import Shape

FP32, BF16 = 4, 2
RUNTIME = {"cpu": 550_000_000, "gpu": 1_500_000_000}  # Python with its libraries; CUDA's context and workspaces
_ROLLOUT_TOKEN = 16  # bytes on rank 0

_Fusion = Literal["liger", "recomputed", "norms"] | None  # what modeling/fused_layers.py does to a layer
_MLP_TENSORS: dict[_Fusion, int] = {None: 4, "norms": 4, "liger": 3, "recomputed": 2}  # saved for the backward pass


@dataclass(frozen=True)
class Work:
    """What a stage asks of a model."""

    shape: Shape
    prompt: int  # tokens
    response: int
    trained: int = 0  # parameters
    per_update: int = 0  # sequences, over all ranks
    per_prompt: int = 1  # sequences that share one prompt
    sampled: int = 0  # sequences that wait to be decoded, over all ranks
    reference: bool = False
    critic: bool = False
    replays_routes: bool = False
    teacher: Shape | None = None  # frozen, on every rank
    judges: tuple[Shape, ...] = ()  # beside a trainer, each in an in-process engine on the first rank
    scorers: tuple[Shape, ...] = ()  # reward models and embedders, on the first device


@dataclass(frozen=True)
class Phase:
    parts: dict[str, int]
    room: int | None

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def excess(self) -> int:
        return 0 if self.room is None else max(self.total - self.room, 0)


def phases(work: Work, resources: Resources, device: Device) -> dict[str, Phase]:
    """Count what the fullest device holds in each phase of a stage: `sampling`, `update`, and `vllm` in vLLM's share.

    A stage that neither samples nor trains has the one phase `loaded`.
    """
    runtime = RUNTIME[device.name]
    found: dict[str, dict[str, int]] = {}
    engine_in_update: dict[str, int] = {}
    vllm: dict[str, Phase] = {}
    if work.sampled and uses_vllm(work, resources, device):
        least = _least_for_vllm(work, resources, device)
        share = vllm_bytes(work, resources, device)
        vllm["vllm"] = Phase(least, share)
        if work.trained and not resources.engine.gpus:
            # A share that the plan chose is whatever is left, so it says nothing of how full the GPU is.
            taken = share if share and resources.engine.gpu_memory else sum(least.values())
            found["sampling"] = {**_beside_engine(work, resources, device), "engine": taken}
            engine_in_update = {"engine": runtime}  # all that stays of a sleeping vLLM
    elif work.sampled:
        engine = _local_engine(work, resources, device)
        found["sampling"] = {**_beside_engine(work, resources, device), **engine}
        if work.critic:  # while it warms up, no new weights will come, so the engine keeps its own
            engine_in_update = {"engine": engine["engine"]}
    elif not work.trained:
        found["loaded"] = {"weights": FP32 * work.shape.parameters}
    if work.trained:
        state = _state(work, resources, device)
        passes = _micro_batch(work, resources, device)
        found["update"] = {**state, **engine_in_update, **_other_models(work, resources, device), **passes}
    room = device.memory and int(device.memory * USABLE_MEMORY)
    listed = {name: {part: held for part, held in parts.items() if held} for name, parts in found.items()}
    return {name: Phase({**parts, "runtime": runtime}, room) for name, parts in listed.items()} | vllm


def reserved_gb(work: Work, resources: Resources, device: Device) -> float:
    """Work out `engine.reserved_gb`: what the fullest of vLLM's GPUs has to hold beside it."""
    if resources.engine.reserved_gb is not None:
        return resources.engine.reserved_gb
    if work.trained and resources.engine.gpus:
        return 0.0
    return (sum(_beside_engine(work, resources, device).values()) + RUNTIME["gpu"]) / 1e9


def vllm_bytes(work: Work, resources: Resources, device: Device) -> int | None:
    """Return vLLM's share of each of its GPUs, or None where their size is not known."""
    if device.memory is None:
        return None
    engine = resources.engine.model_copy(update={"reserved_gb": reserved_gb(work, resources, device)})
    return int(device.memory * engine.memory_share(device.memory, beside_trainer=bool(work.trained)))


def model_memory(work: Work, resources: Resources, device: Device) -> int:
    """Count the bytes of the weights, gradients, optimizer, reference and critic, over all of a stage's devices."""
    if work.trained:
        return sum(_state(work, resources, device).values()) * resources.ranks
    return work.shape.parameters * (compute_bytes(resources, device) if work.sampled else FP32)


def uses_vllm(work: Work, resources: Resources, device: Device) -> bool:
    """Predict whether `engine.kind` comes to vLLM on a GPU."""
    engine = resources.engine
    if not device.is_gpu or engine.kind == "local":
        return False
    found = device.is_elsewhere or default_vllm_python() or _is_installed("vllm")
    return bool(engine.needs_vllm or engine.python or (found and work.shape.parameters >= VLLM_FROM_PARAMETERS))


def saved_state(work: Work) -> int:
    """Count the bytes that a resume point holds beside the model's float32 weights."""
    shape, trained = work.shape, FP32 * work.trained
    state = trained * (2 + work.reference) + work.critic * (FP32 * shape.parameters + 2 * trained)
    if work.trained < shape.parameters:  # LoRA: the weights before merging, and the adapters
        state += FP32 * (shape.parameters - shape.embedding * (2 - shape.tied)) + trained
    return state


def host_memory(work: Work, resources: Resources, device: Device, ranks_here: int) -> int:
    """Count the host memory of a GPU stage's first machine, while a checkpoint is being written."""
    shape, size = work.shape, compute_bytes(resources, device)
    each_rank = RUNTIME["gpu"] + (FP32 * shape.parameters + saved_state(work)) // resources.ranks
    if resources.offload and zero_stage(resources):
        each_rank += FP32 * work.trained * (4 * (1 + work.critic) + work.reference) // resources.ranks
    if not work.sampled:
        return each_rank * ranks_here

    if resources.trainer_makes_room:
        state = _state(work, resources, device)
        each_rank += sum(held for part, held in state.items() if part not in ("gradients", "buffers"))
    routes = work.replays_routes * shape.layers * shape.experts_per_token * (1 if shape.experts <= 256 else 2)
    rollouts = work.sampled * (work.prompt + work.response) * (_ROLLOUT_TOKEN + routes)
    new_weights = size * shape.parameters if uses_vllm(work, resources, device) else 0  # the file that vLLM reads
    return each_rank * ranks_here + rollouts + new_weights


def compute_bytes(resources: Resources, device: Device) -> int:
    """Return the bytes of one number in the arithmetic's precision."""
    is_bf16 = resources.precision == "bf16" or (resources.precision == "auto" and device.is_gpu)
    return BF16 if is_bf16 else FP32


def cache_bytes(shape: Shape, length: float, size: int) -> int:
    """Count the KV cache of one sequence. A recurrent layer's state does not grow, and is left out."""
    return int(2 * size * shape.key_width * shape.attended(length))


@cache
def _is_installed(module: str) -> Any:
    return find_spec(module)


def _state(work: Work, resources: Resources, device: Device) -> dict[str, int]:
    """Count what one rank keeps from step to step."""
    shape, zero, size = work.shape, zero_stage(resources), compute_bytes(resources, device)
    trained, frozen = FP32 * work.trained, size * max(shape.parameters - work.trained, 0)
    on_device = 0 if resources.offload and device.is_gpu else trained // resources.ranks  # of a float32 shard
    state = {"weights": trained + frozen, "gradients": trained, "optimizer": 2 * trained}
    reference = trained
    if zero:
        # Beside Adam's moments, ZeRO keeps a master copy of its shard, and flattens the shard's gradient for a step.
        state["optimizer"] = 4 * on_device
        state["gradients"] = trained if zero == 1 else on_device
        state["buffers"] = FP32 * min(work.trained, ZERO_BUCKET)
    if zero == 3:
        state["weights"] = size * shape.parameters // resources.ranks
        state["optimizer"] = (3 if size == BF16 else 2) * on_device  # in float32, the weights are the masters
        reference = on_device
    critic = sum(state.values()) - (0 if zero else state["gradients"])
    return {**state, "reference": work.reference * reference, "critic": work.critic * critic}


def _beside_engine(work: Work, resources: Resources, device: Device) -> dict[str, int]:
    """Count what stays on a device while the engine samples there."""
    others = _other_models(work, resources, device)
    if not work.trained or (resources.trainer_makes_room and device.is_gpu):
        return others
    state = _state(work, resources, device)
    if not zero_stage(resources):  # plain torch frees the gradients after each step, and ZeRO keeps their buffers
        del state["gradients"]
    return {**state, **others}


def _other_models(work: Work, resources: Resources, device: Device) -> dict[str, int]:
    """Count the models that grade or score the responses."""
    size = compute_bytes(resources, device)
    judges = 0
    for judge in work.judges:
        cache = min(
            int(resources.kv_cache_gb * 2**30), resources.max_sequences * cache_bytes(judge, judge.window, size)
        )
        judges += size * (judge.parameters + judge.tied * judge.embedding) + cache
    teacher = size * work.teacher.parameters if work.teacher else 0
    return {
        "judge": judges,
        "reward models": sum(size * scorer.parameters for scorer in work.scorers),
        "teacher": teacher // (resources.ranks if zero_stage(resources) == 3 else 1),
    }


def _micro_batch(work: Work, resources: Resources, device: Device) -> dict[str, int]:
    """Count what the forward and backward pass of one micro-batch add."""
    shape, size = work.shape, compute_bytes(resources, device)
    is_sharded = zero_stage(resources) == 3
    own_prompt = work.prompt // work.per_prompt if shape.packs else work.prompt
    in_update = work.per_update * (own_prompt + work.response) // resources.ranks
    # A sequence is never split between micro-batches, so the longest one is a floor under the micro-batch.
    longest = (work.prompt + work.response) // resources.sequence_parallel
    tokens = max(min(resources.micro_batch_tokens, in_update), longest)

    is_adapted = work.trained < shape.parameters
    fusion: _Fusion = None
    if shape.model_type in FUSED_ARCHITECTURES and device.is_gpu:
        fusion = "liger" if _is_installed("liger_kernel") else None
    elif shape.model_type in FUSED_ARCHITECTURES and not is_sharded:
        fusion = "norms" if is_adapted else "recomputed"
    layer = _layer_bytes(shape, size, fusion)
    stream = size if is_sharded or is_adapted else FP32  # the residual stream has the embedding's dtype
    if resources.activation_checkpointing:  # each layer's input, and one layer with its gradients
        activations = tokens * (shape.layers * stream * shape.width + 2 * layer)
    else:
        activations = tokens * (shape.layers + 1) * layer

    logits = tokens * shape.vocabulary
    if shape.has_plain_head:
        device_type = "cuda" if device.is_gpu else "cpu"
        chunk = min(logits, HEAD_CHUNK[device_type])
        head = 2 * FP32 * chunk + (FP32 + size) * min(logits - chunk, chunk)  # the last chunk's are still held
        head += FP32 * min(logits, HEAD_KEPT[device_type])
    else:
        head = 5 * FP32 * logits

    parts = {"activations": activations, "logits": head}
    one_layer = shape.parameters // shape.layers
    if is_sharded:  # the largest module with its gradient, and the weights that stay whole for their next use
        kept = min(int(shape.parameters * ZERO_KEPT_SHARE), ZERO_KEPT_MOST)
        parts["gathered weights"] = size * kept + (size + FP32) * max(shape.embedding, one_layer)
    elif size == BF16 and not is_adapted:  # autograd saves all of autocast's copies, unless each layer is recomputed
        parts["bf16 weights"] = BF16 * (one_layer if resources.activation_checkpointing else shape.parameters)
    return parts


def _layer_bytes(shape: Shape, size: int, fusion: _Fusion = None) -> int:
    """Count what autograd saves of one token in one layer. Norms work in float32."""
    width, query, key = shape.width, shape.query_width, shape.key_width
    head_norms = 2 * (query + key) * FP32 if shape.model_type.startswith(("qwen3", "gemma3")) else 0
    norms = FP32 * width * (2 if fusion else 4) * (2 if shape.model_type.startswith(("gemma2", "gemma3")) else 1)
    mlp = size * shape.inner * _MLP_TENSORS[fusion]
    mlp += 2 * size * width * shape.experts_per_token  # each chosen expert has its own copy of the input and output
    if size == FP32:
        return norms + head_norms + mlp + size * (2 * width + 3 * query + 2 * key)
    return norms + head_norms + mlp + size * (5 * width + 4 * query)  # each projection casts its own input


def _least_for_vllm(work: Work, resources: Resources, device: Device) -> dict[str, int]:
    """Count what vLLM needs on each GPU to decode one sequence."""
    shape, size, split = work.shape, compute_bytes(resources, device), resources.engine.tensor_parallel
    return {
        "engine": size * shape.parameters // split,
        "kv cache": cache_bytes(shape, work.prompt + work.response, size) // min(split, shape.key_heads),
        "runtime": RUNTIME[device.name],
    }


def _local_engine(work: Work, resources: Resources, device: Device) -> dict[str, int]:
    shape, size = work.shape, compute_bytes(resources, device)
    one = max(cache_bytes(shape, work.prompt + work.response, size), 1)
    waiting = math.ceil(work.sampled / (resources.ranks if work.trained else 1))
    slots = max(1, min(waiting, resources.max_sequences, int(resources.kv_cache_gb * 2**30) // one))
    prefill = max(min(resources.micro_batch_tokens, slots * work.prompt), work.prompt)
    return {
        "engine": size * (shape.parameters + shape.tied * shape.embedding),
        "kv cache": slots * one,
        "activations": prefill * _layer_bytes(shape, size),
        "logits": 3 * FP32 * slots * shape.vocabulary,
    }
