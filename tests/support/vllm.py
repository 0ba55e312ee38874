"""Finds a real vLLM for tests. docs/vllm.md says how to install its CPU build."""

import os
from importlib.util import find_spec

import pytest
import torch

CPU_PYTHON = os.environ.get("LONGTHINK_TEST_VLLM_PYTHON")

ON_CPU = [
    pytest.mark.slow,
    pytest.mark.skipif(not CPU_PYTHON, reason="needs vLLM's CPU build; set LONGTHINK_TEST_VLLM_PYTHON to its Python"),
]


def on_gpus(count, vllm=True):
    return [
        pytest.mark.gpu,
        pytest.mark.slow,
        pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs"),
        pytest.mark.skipif(vllm and not find_spec("vllm"), reason="needs the vllm extra"),
    ]


def vllm_resources(device="cpu", **engine):
    if device == "cpu":
        engine = {"kind": "vllm", "python": CPU_PYTHON, **engine}
        return {"device": "cpu", "precision": "fp32", "kv_cache_gb": 0.05, "engine": engine}
    return {"device": "cuda", "precision": "bf16", "engine": {"kind": "vllm", "gpu_memory": 0.2, **engine}}
