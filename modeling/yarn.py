"""YaRN as a change to `config.json`, in the form that both `transformers` and vLLM read."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ..core.errors import InputError


def extended_config(
    folder: Path, factor: float, original_length: int | None, beta_fast: float, beta_slow: float
) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if "rope_theta" not in rope:
        raise InputError(
            f"YaRN needs one set of rotary positions for all layers, and `{config.model_type}` models have none.",
            fix="Remove the `extend_context` stage.",
        )
    if (kind := rope.get("rope_type", "default")) != "default":
        raise InputError(
            f"This model's positions are already scaled (`{kind}`), and YaRN would replace that scaling.",
            fix="Extend the model from before it was scaled, or remove the `extend_context` stage.",
        )
    length = original_length or config.max_position_embeddings
    scaling = {
        "factor": factor,
        "original_max_position_embeddings": length,
        "beta_fast": beta_fast,
        "beta_slow": beta_slow,
    }
    config.rope_parameters = {**rope, "rope_type": "yarn", **scaling}
    config.max_position_embeddings = round(length * factor)  # vLLM does not multiply by the factor itself
    return config
