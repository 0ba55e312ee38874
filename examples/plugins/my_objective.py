"""An objective: one loss per token. The loop adds masks, KL and entropy, and reduces over the whole update."""

from torch import Tensor

from longthink.training import Tokens


def winners_only(tokens: Tokens) -> Tensor:
    """Imitate the responses that beat their group, and leave the others alone."""
    return -tokens.advantages.clamp(min=0) * tokens.logprobs
