"""A longer window by YaRN. No weight changes."""

import shutil

from pydantic import Field

from ..core.artifact import CHECKPOINT_INDEX
from ..core.settings import ModelRef
from .base import Inputs, Metrics, Stage, StageConfig
from .context import Context


class ExtendContextConfig(StageConfig):
    """Stretch a model's rotary positions. Short prompts are affected too, so evaluate both models."""

    model: ModelRef = Field(ModelRef("base"), description="The model to extend.")
    factor: float = Field(gt=1, description="The new window as a multiple of the original length.")
    original_length: int | None = Field(
        None, ge=1, description="The length that is stretched; the model's window by default."
    )
    beta_fast: float = Field(
        32, gt=0, description="Frequencies with more turns than this in that length stay as they are."
    )
    beta_slow: float = Field(1, gt=0, description="Those with fewer turns than this are slowed by the whole factor.")


def run(config: ExtendContextConfig, inputs: Inputs, context: Context) -> Metrics:
    from ..modeling.model_folder import copy_tokenizer, link_file
    from ..modeling.yarn import extended_config

    model = inputs[config.model]
    extended = extended_config(model.path, config.factor, config.original_length, config.beta_fast, config.beta_slow)
    extended.save_pretrained(context.out)
    model.prompt_format().save(context.out)
    copy_tokenizer(model.path, context.out)
    # A user's own folder may be overwritten later, so only the weights of a trained stage are shared.
    share = link_file if (model.path / CHECKPOINT_INDEX).exists() else shutil.copyfile
    for file in [*model.path.glob("*.safetensors*"), *model.path.glob("generation_config.json")]:
        share(file, context.out / file.name)
    return {"window": extended.max_position_embeddings}


STAGE = Stage(ExtendContextConfig, run, makes="model", holds="model")
