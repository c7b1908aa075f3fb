"""The bi-encoder's layout, and its prompt as a sentence-transformers repository's own files give it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from tokenizers import Regex
from tokenizers.normalizers import Lowercase, Normalizer, Replace
from transformers import PreTrainedTokenizerBase

from jev_dataset.io.outputs import PathLike
from jev_dataset.records.values import Json

from ... import ragged
from ...backbones import Kind, UnsupportedBackbone, find_file, refuse_static_embeddings
from ...encoding.layout import MAX_OPTION, MAX_STATE, Arranged, Layout
from ...encoding.prompts import Prompt, render
from ...encoding.spans import Frame, Spans
from ...options import LOCAL, Hub, ModelArguments
from .. import FOR_NEW_QUESTIONS

# A question's last slot holds DECIDE plus its type.
PADDING, STATE, INSTRUCTIONS, OPTION, EMPTY, DECIDE = range(6)
PASSAGE = -1  # of a state, after its first
# Older repositories have a flag for each mode. Several modes are concatenated, in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN_TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_UNLIMITED = 1 << 20  # where texts are read apart, a long sequence costs no attention


class Layer(TypedDict, total=False):
    """A step after the pooling. Its `kind` is "normalize", or "dense" with all the other keys."""

    kind: str
    path: str
    in_features: int
    out_features: int
    bias: bool
    activation: str


@dataclass
class SentenceEncoder:
    """The defaults are those that sentence-transformers gives a plain encoder.

    Attributes:
        prefixes: The prompts that go before a state, and before instructions and options.
        pools_prefix: Whether a prefix's tokens count in the pooling.
        lengths: The most tokens in a state and in any other text, with the tokenizer's own.
        width: Keep only so many of a vector's numbers.
    """

    pooling: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[Layer] = field(default_factory=list)
    prefixes: tuple[str, str] = ("", "")
    pools_prefix: bool = True
    lower_case: bool = False
    lengths: tuple[int | None, int | None] = (None, None)
    width: int | None = None


def _read(name: PathLike, file: str, hub: Hub = LOCAL) -> Any:
    path = find_file(name, file, hub)
    return json.loads(Path(path).read_bytes()) if path else {}


def _prefixes(prompts: dict[str, str | None], default: str | None) -> tuple[str, str]:
    """Return the prompts of a state and of other texts.

    The default prompt goes before every text. Without one, a state is a query and an option is a document.
    """
    if default:
        return prompts[default] or "", prompts[default] or ""
    document = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
    return prompts.get("query") or "", document


def _dense(name: PathLike, path: str, hub: Hub = LOCAL) -> Layer:
    config = _read(name, f"{path}/config.json", hub)
    activation = config.get("activation_function", "torch.nn.Tanh")
    plain = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    known = activation.startswith("torch.nn.") and activation.rpartition(".")[2] in _ACTIVATIONS
    if config.get("use_residual") or not plain or not known:
        raise UnsupportedBackbone(f"{name} has a kind of dense layer, in {path}, that the bi-encoder cannot follow")
    if not find_file(name, f"{path}/model.safetensors", hub):
        raise UnsupportedBackbone(f"{name} has no {path}/model.safetensors, and we read no pickle")
    return Layer(
        kind="dense",
        path=path,
        in_features=config["in_features"],
        out_features=config["out_features"],
        bias=config.get("bias", True),
        activation=activation.rpartition(".")[2],
    )


def read_sentence_encoder(name: PathLike, hub: Hub = LOCAL) -> SentenceEncoder:
    if not (modules := _read(name, "modules.json", hub)):
        return SentenceEncoder()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    refuse_static_embeddings(name, hub)
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"} or modules[0]["path"]:
        raise UnsupportedBackbone(
            f"{name} has the modules {', '.join(kinds)}; the bi-encoder follows a Transformer at the top of the "
            "repository, then Pooling, and then Dense and Normalize"
        )
    pooling = _read(name, f"{modules[1]['path']}/config.json", hub)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - set(_POOLING_FLAGS.values()):
        raise UnsupportedBackbone(f"{name} has the unknown pooling {min(unknown)!r}")
    text = _read(name, "sentence_bert_config.json", hub)
    modality = (text.get("modality_config") or {"text": _PLAIN_TEXT}).get("text")
    if modality != _PLAIN_TEXT or "message" in (text.get("modality_config") or ()):
        detail = f"its modality_config is {text['modality_config']}, and ours reads plain text to the last hidden state"
        raise UnsupportedBackbone(f"{name} embeds text in a way that the bi-encoder cannot follow: {detail}")
    length = ((text.get("processing_kwargs") or {}).get("text") or {}).get("max_length") or text.get("max_seq_length")
    whole = _read(name, "config_sentence_transformers.json", hub)
    return SentenceEncoder(
        pooling=modes,
        layers=[
            _dense(name, module["path"], hub) if kind == "Dense" else Layer(kind="normalize")
            for kind, module in zip(kinds[2:], modules[2:])
        ],
        prefixes=_prefixes(whole.get("prompts") or {}, whole.get("default_prompt_name")),
        pools_prefix=pooling.get("include_prompt", True),
        lower_case=text.get("do_lower_case", False),
        lengths=(text.get("query_length") or length, text.get("document_length") or length),
        width=whole.get("truncate_dim"),
    )


@dataclass
class SentencePrompt(Prompt):
    """Each text as a sentence encoder expects it. A noul's option has a text only if it has a description."""

    name = "sentence"
    starts_with_bos = False

    state_prefix: str = ""
    option_prefix: str = ""
    lower_case: bool = False

    def _cased(self, text: str) -> str:
        return text.lower() if self.lower_case else text

    def _prefixed(self, text: str) -> str:
        return text and self._cased(self.option_prefix + text)

    def state(self, value: Json) -> str:
        return self._cased(self.state_prefix + render(value))

    def normalizers(self) -> list[Normalizer]:
        final_sigma = Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς")  # as Python lowers it
        return [final_sigma, Lowercase()] * self.lower_case

    def instructions(self, value: Json) -> str:
        return "" if value is None else self._prefixed(render(value))

    def option(self, kind: str, name: str, description: Json) -> str:
        if kind == "noul":
            return self._prefixed(render(description or ""))
        return self._prefixed(super().option(kind, name, description))


class BiEncoder(Layout):
    """The state, the instructions and each option see only themselves, and each starts at position 0.

    The tokenizer's own frame replaces the markers. An empty text or a `<decide>` becomes one slot that is not read.
    """

    isolates_options = True
    reads_markers = False
    zero_shot = f"its probabilities are uncalibrated, and on nouls and scores {FOR_NEW_QUESTIONS} does far better"
    # A cosine says next to nothing of whether a statement holds, so it must not outvote a model that can tell.
    untrained_temperatures = {"noul": 20.0}
    too_long_advice = "shorten the instructions"
    poor_advice = "another learning rate, or another encoder"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt | None = None) -> None:
        self.prompt = prompt or SentencePrompt()
        self.frame = Frame.of(tokenizer)

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: PreTrainedTokenizerBase, positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        """Return the processor's defaults. Each text gets the tokens that sentence-transformers would give it."""
        encoder = read_sentence_encoder(name, hub)
        lengths = (min(length or tokenizer.model_max_length, positions or MAX_STATE) for length in encoder.lengths)
        state, option = (length - Frame.of(tokenizer).size for length in lengths)
        prompt = SentencePrompt(*encoder.prefixes, encoder.lower_case)
        limits = {"max_len": _UNLIMITED, "max_state": state, "max_option": min(option, MAX_OPTION)}
        return {**limits, "prompt": prompt, "truncate": "head" if tokenizer.truncation_side == "left" else "tail"}

    @classmethod
    def suits_untrained(cls, name: str, kind: Kind, model_args: ModelArguments) -> bool:
        return kind is Kind.SENTENCE_ENCODER

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        longest = np.maximum(instructions, ragged.maxima(options, counts)) - 2
        return np.maximum(states - 1, longest) + self.frame.size

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        """Return the arrays of the other layouts, and `roles`, which tells the head what each text is."""
        groups = [spans.records, spans.questions, spans.options, spans.decides]
        marked = np.concatenate(groups)
        order = np.argsort(marked, kind="stable")
        marked = marked[order]
        roles = np.repeat([STATE, INSTRUCTIONS, OPTION, DECIDE], list(map(len, groups)))[order]
        lengths = np.diff(marked, append=len(ids)) - 1 - (roles == OPTION)
        read = (lengths > 0) | (roles == STATE)
        sizes = np.maximum(1, (lengths + self.frame.size) * read)
        starts = ragged.offsets_of(sizes)[:-1]
        ends = starts + sizes - 1

        tokens = np.full(sizes.sum(), self.frame.filler, np.int64)
        tokens[ragged.ranges(starts + len(self.frame.before), lengths)] = ids[ragged.ranges(marked + 1, lengths)]
        tokens[starts[read, None] + np.arange(len(self.frame.before))] = self.frame.before
        tokens[ends[read, None] - np.arange(len(self.frame.after))] = self.frame.after[::-1]

        decides = starts[roles == DECIDE]
        is_option = roles == OPTION
        placed = Spans(
            starts[roles == STATE],
            starts[roles == INSTRUCTIONS],
            decides,
            starts[is_option],
            ends[is_option],
            spans.option_counts,
        )
        index = np.arange(len(tokens))
        part_start = np.repeat(starts, sizes)
        decide_index = index.copy()
        question_sizes = decides - placed.questions + 1
        decide_index[ragged.ranges(placed.questions, question_sizes)] = np.repeat(decides, question_sizes)
        token_roles = np.repeat(np.where(read, roles, EMPTY), sizes)
        token_roles[decides] = DECIDE + kinds
        arrays = {
            "input_ids": tokens,
            "position_ids": index - part_start,
            "part_start": part_start,
            "last_viewer": np.repeat(ends, sizes),
            "decide_index": decide_index,
            "roles": token_roles,
        }
        return Arranged(arrays, placed)
