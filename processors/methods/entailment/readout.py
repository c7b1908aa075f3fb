"""The entailment readout: an option's logit is the log-odds that its hypothesis follows from the state.

An option with two hypotheses gets the mean of the two. The readout has no weights of its own. So a model is saved as
the plain sequence classifier, which stock transformers opens.
"""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike

from ...attention.host import on_device, on_host, spread
from ...attention.paths import Padded, Path
from ...attention.probe import TOLERANCE, Verdict, choose_path
from ...backbones.config import is_two_way, why_no_mask
from ...backbones.errors import UnsupportedBackbone
from ...modeling.readout import Batch, Readout, Scores
from ...options import Hub
from ...processor import JevProcessor
from .checkpoints import entailment_class, scores_pairs
from .layout import Role
from .pairs import pair_logits
from .relative import is_relative, probe_relative
from .rows import find_pairs, hypothesis_ends
from .tree import branch_logits, head_logits, reads_first_token, runs_tree


def log_odds(logits: torch.Tensor, entailment: int) -> torch.Tensor:
    """Return the log-odds of one class against the others. A reranker's one logit is that already."""
    logits = logits.float()
    if logits.shape[1] == 1:
        return logits[:, 0]
    others = torch.cat([logits[:, :entailment], logits[:, entailment + 1 :]], 1)
    return logits[:, entailment] - others.logsumexp(1)


@torch.no_grad()
def _probe_tree(backbone: PreTrainedModel) -> Verdict:
    """Probe the encoder under the mask, and check that the head alone gives the logits of the whole model."""
    config = backbone.config
    if config.is_encoder_decoder or not is_two_way(config):
        raise UnsupportedBackbone("it is no encoder")
    if is_relative(config):
        verdict = probe_relative(backbone.base_model)
    elif reason := why_no_mask(config):
        raise UnsupportedBackbone(f"its config has {reason}")
    else:
        verdict = choose_path(backbone.base_model)
    if not runs_tree(verdict.path):
        raise UnsupportedBackbone("it must run each question on its own")
    ids = torch.arange(config.vocab_size // 4, config.vocab_size // 4 + 4, device=backbone.device)[None]
    was_training = backbone.training
    try:
        theirs = backbone.eval()(input_ids=ids).logits
        ours = head_logits(backbone, backbone.base_model(input_ids=ids)[0]).to(theirs.device)
    except (AttributeError, TypeError, IndexError) as error:
        raise UnsupportedBackbone(f"its head does not run apart from its encoder: {error}") from None
    finally:
        backbone.train(was_training)
    if not torch.allclose(ours, theirs, atol=TOLERANCE):
        raise UnsupportedBackbone("its head does not run apart from its encoder")
    return verdict


class EntailmentReadout(Readout):
    auto_class = AutoModelForSequenceClassification
    inputs = ("pair_roles", "token_type_ids")
    saves_plain = True

    @classmethod
    def probe(cls, backbone: PreTrainedModel) -> Verdict:
        """Find the path for the tree. Pairs need none, since they are the model's own forward pass."""
        try:
            return _probe_tree(backbone)
        except UnsupportedBackbone as error:
            return Verdict(Padded(is_two_way(backbone.config)), 0.0, 0.0, [str(error)])

    @classmethod
    def prepare(cls, backbone: PreTrainedModel, processor: JevProcessor, name: str, hub: Hub) -> dict[str, Any]:
        config = backbone.config
        if not type(backbone).__name__.endswith("ForSequenceClassification"):
            raise UnsupportedBackbone("this layout takes a model from AutoModelForSequenceClassification")
        if entailment_class(config) is None:
            raise UnsupportedBackbone(
                f"{name or config.model_type} has the classes {', '.join(config.id2label.values())}; this layout takes "
                "a reranker, or a classifier whose `id2label`, in config.json, names one class entailment"
            )
        if getattr(processor.layout, "has_branches", False):
            verdict = cls.probe(backbone)
            if not (runs_tree(verdict.path) and reads_first_token(backbone)):
                reason = "its head reads every token" if runs_tree(verdict.path) else verdict.rejected[0]
                raise UnsupportedBackbone(
                    f"{config.model_type} cannot read a state once, since {reason}; "
                    f"use {setting('option_layout', 'entailment')}"
                )
        return {}

    @classmethod
    def plain_settings(cls, name: PathLike, hub: Hub) -> dict[str, Any] | None:
        return {} if scores_pairs(name, hub) else None

    def forward(self, backbone: PreTrainedModel, path: Path, batch: Batch) -> Scores:
        tensors = (batch["pair_roles"], batch.structure.position, batch["option_index"], batch["decide_index"])
        roles, positions, numbers, decides, last_viewers = on_host(*tensors, batch.structure.last_viewer)
        layers: tuple[torch.Tensor, ...] = ()
        options = np.flatnonzero((numbers >= 0) & (roles != Role.BLANK))
        ends = hypothesis_ends(roles, last_viewers)
        branches = np.flatnonzero(roles == Role.BRANCH)
        if runs_tree(path) and len(branches):
            logits, layers = branch_logits(backbone, path, batch, branches)
        elif len(branches):
            raise UnsupportedBackbone(f"this backbone needs {setting('option_layout', 'entailment')}")
        elif batch.every_layer or batch.mask is not None:
            raise ValueError("each pair is read on its own, so a batch has no hidden states and takes no mask")
        else:
            logits = pair_logits(backbone, batch, *find_pairs(roles, positions, decides, ends))
        scores = log_odds(logits, entailment_class(backbone.config) or 0).to(tensors[0].device)
        (places,) = on_device(scores, options[np.searchsorted(options, ends)])
        counts = spread(torch.ones_like(scores), places, tensors[0].shape)
        return Scores(spread(scores, places, tensors[0].shape) / counts.clamp(min=1), layers)
