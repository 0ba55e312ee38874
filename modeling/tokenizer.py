"""A model's tokenizer."""

from pathlib import Path
from typing import Any

from ..core.errors import InputError


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    fix = "Save the model's tokenizer into the same folder with `tokenizer.save_pretrained`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer does not load: {error}", place=str(folder), fix=fix) from None
    if not tokenizer.encode("0", add_special_tokens=False):  # with no files, some classes load an empty vocabulary
        raise InputError("There is no tokenizer here.", place=str(folder), fix=fix)
    return tokenizer
