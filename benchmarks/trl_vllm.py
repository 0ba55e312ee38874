"""Lets TRL sample with a vLLM that lies in another environment, in TRL's `colocate` mode."""

import argparse
import os
import subprocess
import sys
from functools import partial
from typing import Any


def add_vllm(arguments: argparse.Namespace, max_length: int) -> dict[str, Any]:
    """Make vLLM importable, and return the settings with which TRL uses it. Call this before TRL is imported.

    Both environments need the same Python and torch. On a CPU vLLM is set up as it is for longthink.
    """
    where = [arguments.vllm_python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    packages = subprocess.run(where, check=True, capture_output=True, text=True).stdout.strip()
    sys.path.append(packages)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # vLLM inspects a model's class in a process of its own
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

    import timed

    # TRL has no setting for these, and would sample in the precision that the model was saved in.
    options: dict[str, Any] = {"dtype": "bfloat16" if arguments.precision == "bf16" else "float32"}
    if not timed.ON_GPU:
        os.environ |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
        cache_bytes = int(timed.resources_for(arguments).kv_cache_gb * 2**30)
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}

    from trl.generation import vllm_generation

    vllm_generation.LLM = partial(vllm_generation.LLM, **options)
    if not timed.ON_GPU:
        # vLLM's CPU build packs its weights and drops the originals, so TRL fails to give it new ones. A first step
        # needs none, and leaving them out can only make TRL look faster.
        vllm_generation.VLLMGeneration.sync_weights = lambda self: None
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": max_length,
        "vllm_importance_sampling_correction": False,  # it costs a forward pass, which longthink's side does not make
    }
