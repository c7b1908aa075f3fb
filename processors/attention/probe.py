"""Chooses a backbone's path from its config, and trusts it only after a numeric check against asking alone."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from packaging.version import Version
from transformers import PreTrainedConfig, PreTrainedModel

from jev_dataset.errors import setting

from .. import methods, traits
from ..backbones import UnsupportedBackbone
from ..encoding.layout import Layout
from ..encoding.spans import Markers, find_spans
from .masks import additive, structure_of
from .paths import Flex, Mask, Padded, Path, PerQuestion, SharedCache, Tiles

TOLERANCE = 1e-4
_WINDOW = 4
_LONGER = 10  # tokens of the first state
_STATE = 7  # tokens of the second state
_QUESTIONS = (5, 7)  # tokens of the questions behind each


class Verdict(NamedTuple):
    """`error` is against each question asked alone; `leak` is how far a question moves when the others change.

    Both are the largest difference in the last hidden states, relative to the largest hidden value.
    """

    path: Path
    error: float
    leak: float
    rejected: list[str]


def _widen(module: torch.nn.Module, skipped: Collection[int] = ()) -> list[tuple[torch.Tensor, torch.dtype]]:
    """Make a module's 16-bit tensors fp32, and return what undoes it."""
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if id(tensor) not in skipped]
    lowered = [(tensor, tensor.dtype) for tensor in tensors if tensor.dtype in (torch.float16, torch.bfloat16)]
    for tensor, _ in lowered:
        tensor.data = tensor.data.float()
    return lowered


def _narrow(lowered: list[tuple[torch.Tensor, torch.dtype]]) -> None:
    while lowered:
        tensor, dtype = lowered.pop()
        tensor.data = tensor.data.to(dtype)


@contextmanager
def _in_fp32(backbone: PreTrainedModel) -> Iterator[None]:
    """Run a backbone in fp32.

    Each layer is fp32 only while it runs, so that a 16-bit model's memory does not double.
    """
    stacks = [module for module in backbone.modules() if isinstance(module, torch.nn.ModuleList)]
    running: list[tuple[torch.Tensor, torch.dtype]] = []
    with ExitStack() as stack:
        layers = list(stacks[0]) if stacks else []
        stack.callback(
            _narrow, _widen(backbone, {id(parameter) for layer in layers for parameter in layer.parameters()})
        )
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda module, _: running.extend(_widen(module))))
            stack.enter_context(layer.register_forward_hook(lambda *_: _narrow(running), always_call=True))
        yield


@contextmanager
def probing(backbone: PreTrainedModel) -> Iterator[None]:
    """Set fp32, no dropout, and a window short enough for a short probe to cross, and undo all that afterwards."""
    config = backbone.config
    training = backbone.training
    window = traits.window_of(config)
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision
    try:
        if backbone.device.type == "cuda":
            matmul.fp32_precision = "ieee"
        if window:
            config.sliding_window = min(window, _WINDOW)
        backbone.eval()
        with _in_fp32(backbone), torch.no_grad(), torch.autocast(backbone.device.type, enabled=False):
            yield
    finally:
        if backbone.device.type == "cuda":
            matmul.fp32_precision = precision
        if window:
            config.sliding_window = window
        backbone.train(training)


def _version_advice(config: PreTrainedConfig) -> str:
    """Explain two refusals that are the fault of an older transformers, and not of the backbone."""
    if Version(transformers.__version__) >= Version("5.27"):
        return ""
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true":
        return " FSDP's cpu_ram_efficient_loading needs transformers 5.27 or later."
    if "linear_attention" in (traits.layer_types(config) or []):
        return " With CUDA kernels installed, this architecture needs transformers 5.27 or later."
    return ""


def _tokens(backbone: PreTrainedModel, seed: int) -> torch.Tensor:
    size = backbone.get_input_embeddings().weight.shape[0]
    usable = np.setdiff1d(np.arange(size // 8, size // 2), [getattr(backbone.config, "pad_token_id", None) or 0])
    drawn = np.random.default_rng(seed).choice(usable, (2, _LONGER + _STATE + 2 * sum(_QUESTIONS)))
    return torch.from_numpy(drawn).to(backbone.device)


def _layout() -> dict[str, np.ndarray]:
    """Lay out two records. The first state is longer, so that a path that pads states must pad the second."""
    markers = Markers(*range(1, 6))
    asked = []
    for size in _QUESTIONS:
        asked += [markers.question, markers.option, *[0] * (size - 4), markers.end_option, markers.decide]
    ids = np.array([token for size in (_LONGER, _STATE) for token in (1, *[0] * (size - 1), *asked)])
    arrays = Layout().arrange(ids, find_spans(ids, markers, False), np.zeros(4, np.int8)).arrays
    del arrays["input_ids"]
    return arrays


def _alone(backbone: PreTrainedModel, ids: torch.Tensor, path: Path, state: int = _STATE) -> torch.Tensor:
    """Return the backbone's own run of one state and one question. An encoder's state must not see the question."""
    if not path.two_way:
        return backbone(input_ids=ids[None])[0][0]
    step = torch.arange(len(ids), device=ids.device)
    mask: Any = additive(((step[:, None] >= state) | (step < state))[None, None], torch.float32)
    if traits.window_of(backbone.config):
        far = (step[:, None] - step).abs() > backbone.config.sliding_window - (not path.inclusive_window)
        local = mask.masked_fill(far, torch.finfo(torch.float32).min)
        mask = {"full_attention": mask, traits.WINDOWED: local} if traits.layer_types(backbone.config) else local
    return backbone(input_ids=ids[None], attention_mask=mask)[0][0]


def gap(given: torch.Tensor, wanted: torch.Tensor) -> float:
    """Return the largest difference, relative to the largest wanted value. A `device_map` may keep the two apart."""
    return float(((given.to(wanted.device) - wanted).abs().max() / wanted.abs().max()).nan_to_num(float("inf")))


def _encoder_error(backbone: PreTrainedModel, path: Path) -> float:
    """Measure an encoder's error on a state.

    An encoder's masked run is its own oracle, so check apart that the mask is obeyed and the window is right.
    """
    ids = _tokens(backbone, 0)[0, : _STATE + _QUESTIONS[0]]
    return gap(_alone(backbone, ids, path)[:_STATE], backbone(input_ids=ids[None, :_STATE])[0][0])


def _measure(backbone: PreTrainedModel, path: Path) -> tuple[float, float]:
    ids = _tokens(backbone, 0)
    arrays = {name: torch.from_numpy(values).to(ids.device).expand_as(ids) for name, values in _layout().items()}
    seen = structure_of(**arrays, two_way=path.two_way)
    half = _LONGER + sum(_QUESTIONS)
    last = _QUESTIONS[-1]
    state = slice(half, half + _STATE)
    question = slice(-last, None)
    packed = path.hidden_states(backbone, ids, seen)[-1]
    errors = [_encoder_error(backbone, path)] if path.two_way else []
    for row, own_state, asked in [(1, state, question), (0, slice(_LONGER), slice(_LONGER, _LONGER + _QUESTIONS[0]))]:
        alone = _alone(
            backbone, torch.cat([ids[row, own_state], ids[row, asked]]), path, size := len(ids[row, own_state])
        )
        errors.append(gap(packed[row, asked], alone[size:]))
    changed = _tokens(backbone, 1)
    changed[1, state] = ids[1, state]
    changed[1, question] = ids[1, question]
    return max(errors), gap(path.hidden_states(backbone, changed, seen)[-1][1, question], packed[1, question])


def _measure_texts(backbone: PreTrainedModel, path: Path) -> tuple[float, float]:
    """Measure as `_measure`, for texts that see only themselves."""
    sizes = np.array([_STATE, _STATE + _QUESTIONS[0], _QUESTIONS[0]])
    ids, changed = (_tokens(backbone, seed)[0, : sizes.sum()] for seed in (0, 1))
    changed[:_STATE] = ids[:_STATE]

    def read(tokens: torch.Tensor) -> list[torch.Tensor]:
        ((members, hidden),) = path.read_texts(backbone, tokens.cpu().numpy(), sizes, None)
        return [hidden.split(sizes[members].tolist())[place] for place in np.argsort(members)]

    together = read(ids)
    alone = [backbone(input_ids=text[None])[0][0] for text in ids.split(sizes.tolist())]
    return max(map(gap, together, alone)), gap(read(changed)[0], together[0])


def _is_two_way(backbone: PreTrainedModel) -> bool:
    ids = _tokens(backbone, 0)[:1, :3]
    changed = torch.cat([ids[:, :2], ids[:, 2:] + 1], 1)
    hidden = backbone(input_ids=ids)[0]
    if not hidden.isfinite().all():
        raise FloatingPointError
    return gap(backbone(input_ids=changed)[0][:, :2], hidden[:, :2]) > TOLERANCE / 10


def _why_no_mask(backbone: PreTrainedModel) -> str | None:
    for name, buffer in backbone.named_buffers():
        if buffer.dim() >= 2 and buffer.shape[-1] == buffer.shape[-2] > 1 and not buffer.is_floating_point():
            return f"a fixed mask in {name}"
    return traits.why_no_mask(backbone.config)


def _candidates(backbone: PreTrainedModel, implementation: str, texts_apart: bool, rejected: list[str]) -> list[Path]:
    try:
        two_way = _is_two_way(backbone) or traits.is_two_way(backbone.config)
    except FloatingPointError:
        raise UnsupportedBackbone(
            "the model's outputs are not finite; its training may have diverged, so try a lower learning rate"
        ) from None
    except Exception as failure:
        raise UnsupportedBackbone(
            f"{backbone.config.model_type} does not run on token ids alone: {failure}"
        ) from failure
    kinds: list[type[Path]] = [Tiles, Mask, PerQuestion] if implementation == "sdpa" else [Mask, PerQuestion]
    if reason := _why_no_mask(backbone):
        rejected.append(f"a pack: the config has {reason}")
        kinds = [PerQuestion]
    offset = traits.position_offset(backbone)
    edges = (True, False) if two_way and traits.window_of(backbone.config) else ()
    if texts_apart:
        packed = [Tiles(two_way, offset, edge) for edge in edges or [False] if Tiles in kinds]
        return [*packed, Padded(two_way)]
    if edges:  # encoders differ on whether a window's edge is inside it
        return [kind(two_way, offset, edge) for kind in kinds if kind is not PerQuestion for edge in edges]
    shared = [SharedCache(False, always=True)] * (not two_way and traits.is_hybrid(backbone.config))
    return [*shared, *(kind(two_way, offset) for kind in kinds)]


@contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)


@contextmanager
def without_flex(backbone: PreTrainedModel) -> Iterator[None]:
    """Run eager attention in place of flex, which would compile for one length and take later ones to be dynamic."""
    asked = backbone.config._attn_implementation
    backbone.set_attn_implementation("eager" if asked == Flex.implementation else asked)
    try:
        yield
    finally:
        backbone.set_attn_implementation(asked)


def choose_path(backbone: PreTrainedModel, texts_apart: bool = False) -> Verdict:
    """Set the backbone up for the fastest path that proves exact, or raise `UnsupportedBackbone`."""
    try:
        return _choose_path(backbone, texts_apart)
    except UnsupportedBackbone as error:
        error.args = (f"{error}{_version_advice(backbone.config)}",)
        raise


def _choose_path(backbone: PreTrainedModel, texts_apart: bool) -> Verdict:
    config = backbone.config
    asked = "sdpa" if config._attn_implementation == Tiles.implementation else config._attn_implementation
    if asked not in ("eager", "sdpa", "flex_attention"):
        raise UnsupportedBackbone(
            f"{asked} cannot take the mask that isolates questions; use sdpa, eager or flex_attention"
        )
    if texts_apart and asked == Flex.implementation:
        raise UnsupportedBackbone(
            "texts that are read apart have no static shape for flex_attention; use sdpa or eager"
        )
    if asked == "sdpa" and getattr(config, "attn_logit_softcapping", None):
        asked = "eager"  # sdpa has no score cap, and some releases of transformers drop it without a word
    # Flex takes the dense mask's place, so the dense mask is probed, which needs no compiler and no accelerator.
    probed = "eager" if asked == "flex_attention" else asked
    rejected: list[str] = []
    with probing(backbone):
        backbone.set_attn_implementation(probed)
        for path in _candidates(backbone, probed, texts_apart, rejected):
            backbone.set_attn_implementation(path.implementation or probed)
            try:
                error, leak = (_measure_texts if texts_apart else _measure)(backbone, path)
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # whatever a backbone raises, it means that this path is not for it
                rejected.append(f"{path.name}: {type(failure).__name__}: {str(failure)[:200]}")
                continue
            if max(error, 10 * leak) > TOLERANCE:
                rejected.append(f"{path.name}: error {error:.1e}, leak {leak:.1e}")
            elif asked != Flex.implementation:
                return Verdict(SharedCache(False) if isinstance(path, SharedCache) else path, error, leak, rejected)
            elif path.follows_any_mask:
                backbone.set_attn_implementation(asked)
                return Verdict(Flex(**vars(path)), error, leak, rejected)
            else:
                rejected.append("flex_attention: this backbone must run each question on its own; use sdpa or eager")
    backbone.set_attn_implementation(asked)
    able = methods.layouts_where(lambda method, _: method.readout_class().reads_texts_apart)
    advice = "" if texts_apart else f" It may still work with {setting('option_layout')} set to {able}."
    tried = "; ".join(rejected)
    raise UnsupportedBackbone(f"{config.model_type} cannot keep questions apart exactly. Tried: {tried}.{advice}")
