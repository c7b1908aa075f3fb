"""What the readouts share in which a language model's own head answers."""

from functools import partial

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel

from ...attention.host import on_device
from ...attention.probe import TOLERANCE, Verdict, in_eval_mode, without_flex
from ...backbones.errors import UnsupportedBackbone
from ...modeling.loading import text_model
from ...modeling.readout import Readout

_CHUNK = 1 << 25  # logits in one matrix product
# How architectures name what they do to their logits behind the matrix.
_FACTORS = ("logit_scale", "lm_head_multiplier")
_DIVISORS = ("logits_scaling",)
_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def vocabulary_logits(backbone: PreTrainedModel, hidden: torch.Tensor) -> torch.Tensor:
    config = backbone.config.get_text_config()
    logits = backbone.get_output_embeddings()(hidden).to(hidden.device).float()
    for name in (*_FACTORS, *_DIVISORS, *_CAPS):
        if value := getattr(config, name, None):
            logits = logits * value if name in _FACTORS else logits / value
            logits = logits.tanh() * value if name in _CAPS else logits
    return logits


def _picked(backbone: PreTrainedModel, hidden: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    logits = vocabulary_logits(backbone, hidden)
    return logits[rows, tokens] - logits.logsumexp(1)[rows]


def token_log_probs(
    backbone: PreTrainedModel, hidden: torch.Tensor, sources: np.ndarray, tokens: np.ndarray, at_once: bool
) -> torch.Tensor:
    """Return the log-probability of each of `tokens`, behind the token at its place in `sources` of the flattened
    batch.

    The vocabulary's matrix is applied once at each distinct source, and in chunks whose logits are not kept.
    """
    distinct, rows = np.unique(sources, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    step = max(1, len(distinct) if at_once else _CHUNK // backbone.config.get_text_config().vocab_size)
    places, within, wanted, restore = on_device(hidden, distinct, rows[order] % step, tokens[order], np.argsort(order))
    parts = hidden.flatten(0, 1).index_select(0, places).split(step)
    sizes = np.bincount(rows // step, minlength=len(parts)).tolist()
    is_large = len(parts) > 2 and torch.is_grad_enabled()
    pick = partial(_picked, backbone)
    log_probs = [
        checkpoint(pick, *inputs, use_reentrant=False) if is_large else pick(*inputs)
        for inputs in zip(parts, within.split(sizes), wanted.split(sizes))
    ]
    return torch.cat(log_probs)[restore]


class LanguageReadout(Readout):
    auto_class = AutoModelForCausalLM

    @classmethod
    def probe(cls, backbone: PreTrainedModel) -> Verdict:
        """Probe the attention, and check that our logits are those of the model's own forward pass."""
        config = backbone.config.get_text_config()
        encoder = text_model(backbone)
        ids = torch.arange(config.vocab_size // 4, config.vocab_size // 4 + 4, device=backbone.device)[None]
        with torch.no_grad(), in_eval_mode(backbone), without_flex(encoder):
            theirs = backbone(input_ids=ids, use_cache=False).logits.float()
            ours = vocabulary_logits(backbone, encoder(input_ids=ids, use_cache=False)[0]).to(theirs.device)
        verdict = super().probe(backbone)
        tolerance = TOLERANCE if backbone.dtype == torch.float32 else 2e-2
        if verdict.path.two_way:
            raise UnsupportedBackbone(f"{config.model_type} is an encoder, and this layout takes a causal model")
        if theirs.shape != ours.shape or not (theirs - ours).abs().max() <= tolerance * theirs.abs().max():
            raise UnsupportedBackbone(f"{config.model_type} makes its logits in a way that this layout cannot follow")
        return verdict
