"""Gets a CPU's real matrix rate. On AMD CPUs with AVX-512, torch's default fp32 kernel runs at under half of it."""

import functools

import torch
from torch import nn

_WORTHWHILE = 256  # narrower layers gain less than the change costs


def has_quick_bf16(width: int) -> bool:
    """Whether this CPU multiplies bf16 natively, and a backbone is wide enough to gain. Emulated bf16 is slow."""
    return width >= _WORTHWHILE and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def _linear(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    plain = inputs.device.type == "cpu" and inputs.dtype == layer.weight.dtype == torch.float32
    watched = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not plain or watched or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")


def use_quickest_fp32(backbone: nn.Module) -> None:
    """With AVX-512, linear layers go through oneDNN whenever no gradient is needed. That is still fp32 throughout."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in backbone.modules():
            if type(layer) is nn.Linear and min(layer.weight.shape) >= _WORTHWHILE and "forward" not in vars(layer):
                vars(layer)["forward"] = functools.partial(_linear, layer)
