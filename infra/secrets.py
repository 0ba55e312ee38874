"""Keeps tokens and keys out of manifests, logs and MLflow."""

import os
import re
from typing import Any

_URL_USER = re.compile(r"(?<=://)[^/\s@]+@")
_URL_SECRET = re.compile(r"([?&][\w-]*(?:key|token|secret|password|sig|signature)=)[^&\s\"'`]+", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(_KEY|TOKEN|SECRET|PASSWORD|AUTH_STRING)$")
_SHORTEST_SECRET = 12  # below this, a placeholder such as `EMPTY` would blank out ordinary words


def redact(value: Any) -> Any:
    """`value`, at any depth, less the credentials in URLs and the values of secret environment variables."""
    secrets = [
        text for name, text in os.environ.items() if _SECRET_VARIABLE.search(name) and len(text) >= _SHORTEST_SECRET
    ]

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(child) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return [clean(child) for child in item]
        if not isinstance(item, str):
            return item
        for secret in secrets:
            item = item.replace(secret, "***")
        return _URL_SECRET.sub(r"\1***", _URL_USER.sub("***@", item))

    return clean(value)
