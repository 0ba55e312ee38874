"""Where an OpenAI-compatible server is, and how hard it may be asked."""

from typing import Annotated

from pydantic import Field

from .settings import Settings, Unkeyed


class ServerSettings(Settings):
    """A teacher, judge or evaluated model behind an OpenAI-compatible API."""

    url: Annotated[str, Unkeyed()] = Field(pattern=r"^https?://", description="The API's root, ending in `/v1`.")
    model: str = Field(description="The model's name on that server.")
    revision: str = Field(
        default="", description="Change this when the server's weights change, so that nothing stale is used."
    )
    api_key_env: Annotated[str, Unkeyed()] = Field(
        default="OPENAI_API_KEY", description="The environment variable that holds the key."
    )
    concurrency: Annotated[int, Unkeyed()] = Field(default=8, ge=1, description="Requests in flight at once.")
    requests_per_minute: Annotated[float | None, Unkeyed()] = Field(default=None, gt=0, description="Rate limit.")
    retries: Annotated[int, Unkeyed()] = Field(default=6, ge=0, description="Further tries after a passing fault.")
    timeout: Annotated[float, Unkeyed()] = Field(default=600, gt=0, description="Seconds to wait for one reply.")
