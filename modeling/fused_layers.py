"""Norms and MLPs that save less for the backward pass: Liger's kernels on a GPU, and plain torch on a CPU.

Each model's own modules are switched. Liger's helper would patch the classes, and so the engine's model too.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ..core.resources import FUSED_ARCHITECTURES
from .onednn import linear, weight_gradient


def _layers(model: Any) -> list[Any]:
    """List the layers of an architecture whose norm is Llama's and whose MLP is SwiGLU, and none of any other."""
    is_known = model.config.model_type in FUSED_ARCHITECTURES and model.config.hidden_act == "silu"
    return list(model.base_model.layers) if is_known else []


def use_liger_if_installed(model: Any) -> None:
    """Switch this model's norms and MLPs to Liger's kernels."""
    if not _layers(model) or not find_spec("liger_kernel"):
        return
    ops = import_module("liger_kernel.ops")

    def norm(module: Any, states: Tensor) -> Tensor:
        return ops.LigerRMSNormFunction.apply(states, module.weight, module.variance_epsilon, 0.0, "llama", False)

    def mlp(module: Any, states: Tensor) -> Tensor:
        return module.down_proj(ops.LigerSiLUMulFunction.apply(module.gate_proj(states), module.up_proj(states)))

    for layer in _layers(model):
        layer.mlp.forward = partial(mlp, layer.mlp)
        for module in (layer.input_layernorm, layer.post_attention_layernorm):
            module.forward = partial(norm, module)


def recompute_elementwise(model: Any) -> None:
    """Make this model's norms and MLPs save only their inputs, and compute the cheap steps again in the backward pass.

    The MLP then reads the weight of `down_proj` without calling that module, so this does not suit ZeRO-3.
    """

    def norm(module: Any, states: Tensor) -> Any:
        return _RmsNorm.apply(states, module.weight, module.variance_epsilon)

    def mlp(module: Any, states: Tensor) -> Any:
        return _GatedOutput.apply(module.gate_proj(states), module.up_proj(states), module.down_proj.weight)

    for layer in _layers(model):
        if isinstance(layer.mlp.down_proj, nn.Linear) and layer.mlp.down_proj.bias is None:  # it may have an adapter
            layer.mlp.forward = partial(mlp, layer.mlp)
        for module in (layer.input_layernorm, layer.post_attention_layernorm):
            module.forward = partial(norm, module)


class _RmsNorm(torch.autograd.Function):
    """Computes `weight * states / rms(states)`, with the division in float32."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / states.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).to(states.dtype).to(torch.result_type(states, weight)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = ctx.saved_tensors
        grad, normed = grads[0].float(), states * scale
        weight_grad = (grad * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # The norm ignores its input's length, so the gradient loses its component along the input.
        grad = grad * weight
        along = (grad * normed).mean(-1, keepdim=True)
        return grad.addcmul_(normed, along, value=-1).mul_(scale), weight_grad, None


class _GatedOutput(torch.autograd.Function):
    """Computes `(silu(gate) * up) @ weight.T`, in the dtype of `gate`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(nn.functional.silu(gate).mul_(up), weight.to(gate.dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        grad, opened = grads[0].flatten(0, -2), nn.functional.silu(gate)
        weight_grad = weight_gradient(grad, (opened * up).flatten(0, -2)) if ctx.needs_input_grad[2] else None
        product_grad = linear(grad, weight.to(gate.dtype).T).view_as(gate)
        up_grad = opened.mul_(product_grad)
        return torch.ops.aten.silu_backward(product_grad.mul_(up), gate), up_grad, weight_grad
