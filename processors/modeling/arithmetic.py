"""Gets a CPU's real matrix rate. On AMD CPUs with AVX-512, torch's default fp32 kernel runs at under half of it."""

import torch
from torch import nn

_WORTHWHILE = 256  # narrower layers gain less than the change costs


def has_quick_bf16(width: int) -> bool:
    """Tell whether this CPU multiplies bf16 natively, and a backbone is wide enough to gain. Emulated bf16 is slow."""
    return width >= _WORTHWHILE and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class Linear(nn.Linear):
    """Goes through oneDNN whenever no gradient is needed. That is still fp32 throughout."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        plain = inputs.device.type == "cpu" and inputs.dtype == self.weight.dtype == torch.float32
        watched = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not plain or watched or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def _gains_from_onednn() -> bool:
    """Tell whether oneDNN would be quicker.

    On Intel's CPUs, the default kernel is the quicker one. Older releases of torch cannot name the CPU.
    """
    intel = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return not intel and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_quickest_fp32(backbone: nn.Module) -> None:
    """Replace the wide linear layers with ours, which share their parameters. One that is wrapped stays."""
    for name, layer in list(backbone.named_modules()) if _gains_from_onednn() else ():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _WORTHWHILE and "forward" not in vars(layer):
            quick = Linear(layer.in_features, layer.out_features, device="meta")
            quick.weight = layer.weight
            quick.bias = layer.bias
            vars(quick)["_is_hf_initialized"] = getattr(layer, "_is_hf_initialized", False)
            backbone.set_submodule(name, quick.train(layer.training))
