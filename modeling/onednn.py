"""Linear layers through oneDNN, where it beats the BLAS that torch calls by default on x86 CPUs.

It does for decoding, whose weights it reorders once. For training it does only with AVX-512, on AMD's CPUs above all.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_TRAINS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_FROM_ELEMENTS = 100_000  # below this, a call's fixed cost outweighs the gain
_ops: Any = torch.ops.mkldnn


def suits_onednn(weight: Tensor) -> bool:
    supported = weight.dtype == torch.float32 or (_HAS_ONEDNN and _ops._is_mkldnn_bf16_supported())
    return _HAS_ONEDNN and supported and weight.device.type == "cpu" and weight.numel() >= _ONEDNN_FROM_ELEMENTS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias`, with no gradient."""
    if _TRAINS_FASTER and weight.dtype == torch.float32 and suits_onednn(weight):  # torch itself sends bf16 to oneDNN
        return _ops._linear_pointwise(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad = grads[0].flatten(0, -2)
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T).view_as(inputs) if for_inputs else None,
            weight_gradient(grad, inputs.flatten(0, -2)) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def weight_gradient(output_grad: Tensor, inputs: Tensor) -> Tensor:
    return linear(output_grad.T, inputs.T)


class _TrainedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _Linear.apply(input, self.weight, self.bias)  # pyright: ignore[reportReturnType]


def train_through_onednn(model: nn.Module) -> None:
    """Send a model's large linear layers through oneDNN. This suits only float32 arithmetic on one process."""
    for module in model.modules():
        if _TRAINS_FASTER and type(module) is nn.Linear and suits_onednn(module.weight):
            module.__class__ = _TrainedLinear


class FrozenLinear(nn.Module):
    """A linear layer for generation, whose weight is stored as the kernel reads it and so is never reordered again."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias, self.dtype, self.device = bias, dtype, weight.device
        self.load(weight)

    def load(self, weight: Tensor) -> None:
        weight = weight.detach().to(self.device, self.dtype)
        self.reordered = suits_onednn(weight)
        self.weight = _ops._reorder_linear_weight(weight, 64) if self.reordered else weight.clone()

    def drop_weight(self) -> None:
        """Free the weight until the next `load`."""
        self.weight = torch.empty(0)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.reordered:
            return _ops._linear_pointwise(inputs.to(self.dtype), self.weight, self.bias, "none", [], "")
        return nn.functional.linear(inputs.to(self.dtype), self.weight, self.bias)
