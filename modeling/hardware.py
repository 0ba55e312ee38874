"""Chooses the device, precision and threads for this machine."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from ..core.errors import InputError
from ..core.resources import Resources, zero_stage

# Below this, a CPU spends its time on Python and on casts, and bf16 gains nothing.
BF16_FROM_PARAMETERS = 20_000_000


@dataclass(frozen=True)
class Hardware:
    """Where a model computes, and in which precision."""

    device: torch.device
    dtype: torch.dtype  # of the arithmetic; trained weights are always float32

    def autocast(self) -> torch.autocast:
        # Its cache would hold a whole bf16 copy of the model on every rank, whatever ZeRO and checkpointing save.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def __str__(self) -> str:
        return f"{self.device.type}, {'bf16' if self.dtype == torch.bfloat16 else 'fp32'}"


def cpu_has_fast_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Emulated, a matmul takes up to 100 times as long as in fp32."""
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(native) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def tune_malloc(*, keep_freed: bool) -> None:
    """Tell glibc what to do with freed tensors.

    Keeping them spares the next micro-batch from faulting them in again. But under ZeRO-3 whole weights come and go
    between lasting shards, and the holes that they leave would add up to more than sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1 if keep_freed else 2**22)
        mallopt(mmap_threshold, 2**25 if keep_freed else 2**17)


def return_freed_memory() -> None:
    """Give the system the memory that glibc has kept. Its holes seldom fit the tensors of another kind of work."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def choose_device(resources: Resources) -> torch.device:
    """Return this rank's GPU, or else the CPU."""
    if resources.device == "cuda" and not torch.cuda.is_available():
        raise InputError("`resources.device` is `cuda`, but torch finds no GPU.", fix="Set it to `auto` or `cpu`.")
    if resources.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def choose_hardware(resources: Resources, parameters: int) -> Hardware:
    """Choose the device and precision for a model of this size, and set this process up for them."""
    device = choose_device(resources)
    if resources.threads:
        torch.set_num_threads(resources.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        tune_malloc(keep_freed=zero_stage(resources) != 3)
        fast = cpu_has_fast_bf16() and parameters >= BF16_FROM_PARAMETERS
    bf16 = resources.precision == "bf16" or (resources.precision == "auto" and fast)
    return Hardware(device, torch.bfloat16 if bf16 else torch.float32)
