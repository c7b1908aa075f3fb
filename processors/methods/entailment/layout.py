"""The entailment layouts. The state is the premise, and the instructions with one option are a hypothesis.

    pairs   [CLS] state [SEP] | instructions | option [SEP]       | option [SEP]       | …
    tree    [CLS] state [SEP] | instructions | [CLS] option [SEP] | [CLS] option [SEP] | …

Both hold the state once. The readout joins the parts of `pairs` into one text for each hypothesis, and runs `tree` as
it is, under the mask. An option with both a name and a description takes two such places.
"""

import os
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jev_dataset.io.outputs import PathLike

from ... import ragged
from ...backbones import Kind, UnsupportedBackbone, cross_encoder_settings, find_file, read_json, reading
from ...encoding.assembly import Assembly
from ...encoding.layout import MAX_OPTION, MAX_STATE, Arranged, BiasShares, Layout
from ...encoding.prompts import Prompt
from ...encoding.spans import NOUL, Frame, Spans, Splice
from ...options import Hub, ModelArguments
from .prompts import HypothesisPrompt

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_UNLIMITED = 1 << 20  # a pair is read on its own, so a long sequence costs no attention


def entailment_class(config: "PreTrainedConfig") -> int | None:
    """Return the class that means entailment, which for a reranker is its only one. None means that there is none."""
    if config.num_labels == 1:
        return 0
    return next((int(index) for index, name in config.id2label.items() if name.lower().startswith("entail")), None)


def saved_classes(name: PathLike, hub: Hub) -> "PreTrainedConfig | None":
    """Return a config with the classes of `name`, if it was saved as a sequence classifier."""
    from transformers import PreTrainedConfig  # it imports torch, which an export does without

    path = find_file(name, "config.json", hub) if os.fspath(name) else None
    if path is None:
        return None
    with reading(path) as saved:
        if not any(kind.endswith("ForSequenceClassification") for kind in saved.get("architectures") or ()):
            return None
        return PreTrainedConfig(**{key: saved[key] for key in ("id2label", "num_labels") if saved.get(key)})


def scores_pairs(name: PathLike, hub: Hub) -> bool:
    """Tell whether `name` was saved as an NLI model, a zero-shot classifier or a reranker."""
    classes = saved_classes(name, hub)
    return classes is not None and entailment_class(classes) is not None


def default_prompt(name: PathLike, tokenizer: "PreTrainedTokenizerBase", hub: Hub) -> str:
    """Return what `CrossEncoder` puts before a pair's first text. Refuse a model whose pairs it changes otherwise.

    An NLI model may have merely inherited a chat template. That one has no place for a query, and is not used.
    """
    settings = cross_encoder_settings(name, hub)
    if settings:
        module = read_json(name, "sentence_bert_config.json", hub)
        changes = [key for key in ("do_lower_case", "processing_kwargs") if module.get(key)]
        has_template = "message" in module.get("modality_config", ())
    else:
        changes = []
        is_reranker = getattr(saved_classes(name, hub), "num_labels", None) == 1
        has_template = bool(tokenizer.chat_template) and (is_reranker or "query" in str(tokenizer.chat_template))
    if has_template or changes:
        cause = "a chat template" if has_template else f"`{changes[0]}` in sentence_bert_config.json"
        raise UnsupportedBackbone(f"{name} reads its pairs through {cause}, and this layout gives it plain pairs")
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""


class Role(IntEnum):
    """The values of a batch's `pair_roles`. A `BRANCH` is a hypothesis's own [CLS], and a `BLANK` slot is not read."""

    BLANK = 0
    STATE = 1
    INSTRUCTIONS = 2
    OPTION = 3
    BRANCH = 4


class PairFrame(NamedTuple):
    """The ids that a tokenizer puts before, between and after two texts, and the token types of both halves."""

    before: list[int]
    between: list[int]
    after: list[int]
    between_types: list[int]
    second_type: int

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "PairFrame":
        pair = tokenizer("a", "a", return_special_tokens_mask=True)
        ids = pair["input_ids"]
        types = pair.get("token_type_ids") or [0] * len(ids)
        words = [place for place, is_special in enumerate(pair["special_tokens_mask"]) if not is_special]
        between = slice(words[len(words) // 2 - 1] + 1, words[len(words) // 2])
        return cls(ids[: words[0]], ids[between], ids[words[-1] + 1 :], types[between], types[words[-1]])


def _hypothesis_spans(spans: Spans, second_starts: np.ndarray) -> Spans:
    """Return the spans with each hypothesis as an option, given where the options' second hypotheses start."""
    added = np.bincount(np.searchsorted(spans.decides, second_starts), minlength=len(spans.decides))
    starts = np.sort(np.concatenate([spans.options, second_starts]))
    ends = np.sort(np.concatenate([spans.option_ends, second_starts - 1]))
    return Spans(spans.records, spans.questions, spans.decides, starts, ends, spans.option_counts + added)


class Pairs(Layout):
    """It adds `pair_roles` and `token_type_ids`. A noul's "false" with no description is one blank slot."""

    prompt: HypothesisPrompt
    isolates_options = True
    reads_markers = False
    keeps_long_questions = True
    bias_shares = BiasShares(bare=0.3, described=0.3, score=0.6, noul=0.5)
    has_branches = False
    zero_shot = "its probabilities are uncalibrated"
    too_long_advice = "shorten the instructions"
    poor_advice = "another learning rate, or a larger backbone"

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", prompt: Prompt | None = None) -> None:
        self.prompt = prompt if isinstance(prompt, HypothesisPrompt) else HypothesisPrompt()
        self.pair = PairFrame.of(tokenizer)
        self.frame = Frame(tuple(self.pair.before), tuple(self.pair.between), tokenizer.pad_token_id or 0)
        self.branch = self.pair.before if self.has_branches else []
        control_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}  # no text becomes one
        self.separator = min(control_ids, default=tokenizer.unk_token_id)

    @classmethod
    def settings_for(
        cls, name: str, tokenizer: "PreTrainedTokenizerBase", positions: int | None, hub: Hub
    ) -> dict[str, Any]:
        """Return the processor's defaults. A state gets five eighths of the positions, since a pair holds more."""
        positions = positions or MAX_STATE
        limits = {"max_state": min(MAX_STATE, positions * 5 // 8), "max_option": min(MAX_OPTION, positions // 4)}
        settings = {**limits, "prompt": HypothesisPrompt(default_prompt(name, tokenizer, hub))}
        return settings if cls.has_branches else {**settings, "max_len": _UNLIMITED}

    @classmethod
    def is_made_for(cls, name: str, hub: Hub) -> bool:
        return not cls.has_branches and scores_pairs(name, hub)

    @classmethod
    def suits_untrained(cls, name: str, kind: Kind, model_args: ModelArguments) -> bool:
        """Take any classifier, so that one whose classes do not serve is told so."""
        hub = model_args.hub
        is_encoder = kind is Kind.SENTENCE_ENCODER and not cross_encoder_settings(name, hub)
        return cls.is_made_for(name, hub) if is_encoder else saved_classes(name, hub) is not None

    def reorders(self, kinds: np.ndarray) -> np.ndarray:
        return np.zeros(len(kinds), bool)

    def _side_by_side(self, kinds: np.ndarray) -> np.ndarray:
        return np.ones(len(kinds), bool)

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        words = (states - 1) + (instructions - 2) + (ragged.maxima(options, counts) - 2)
        return words + self.frame.size + len(self.branch) + len(self.pair.after) + 1

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        counts = spans.option_counts
        firsts = ragged.offsets_of(counts)[:-1]
        is_blank = np.zeros(len(spans.options), bool)
        is_blank[firsts[kinds == NOUL]] = True
        is_blank &= spans.option_ends == spans.options + 1
        follows_state = ~np.isin(spans.questions - 1, spans.decides)
        opening = np.array(follows_state) * len(self.pair.between)
        separators = np.flatnonzero(ids == self.separator)

        splice = Splice(ids)
        splice.replace(spans.records, [self.pair.before or [self.frame.filler]] * len(spans.records))
        splice.replace(spans.questions, [self.pair.between if is_first else [] for is_first in follows_state])
        splice.replace(spans.options, [[] if blank else self.branch for blank in is_blank])
        splice.replace(separators, [self.pair.after + self.branch] * len(separators))
        splice.replace(spans.option_ends, [[self.frame.filler] if blank else self.pair.after for blank in is_blank])
        splice.replace(spans.decides, [[self.frame.filler]] * len(counts))
        tokens, at = splice.result()

        starts = at[spans.options]
        ends = at[spans.option_ends + 1] - 1
        placed = Spans(at[spans.records], at[spans.questions] + opening, at[spans.decides], starts, ends, counts)
        hypotheses = _hypothesis_spans(placed, at[separators] + len(self.pair.after))
        arrays = super().arrange(tokens, hypotheses, kinds).arrays
        roles = np.full(len(tokens), Role.STATE)
        roles[ragged.ranges(placed.questions, starts[firsts] - placed.questions)] = Role.INSTRUCTIONS
        roles[ragged.ranges(starts, ends - starts + 1)] = Role.OPTION
        roles[hypotheses.options] = Role.BRANCH if self.has_branches else Role.OPTION
        roles[np.concatenate([placed.decides, starts[is_blank]])] = Role.BLANK
        types = np.where(roles == Role.STATE, 0, self.pair.second_type)
        between = ragged.ranges(placed.questions - opening, opening)
        types[between] = np.resize(self.pair.between_types, len(between))
        return Arranged({**arrays, "pair_roles": roles, "token_type_ids": types}, placed)


class Tree(Pairs):
    """The state sees itself, the instructions see the state, and each hypothesis is a branch that sees both."""

    has_branches = True
    zero_shot = "its probabilities are uncalibrated, and it loses accuracy under this mask until it is trained with it"


class EntailmentAssembly(Assembly):
    """Such an option's tokens are those of its name, the layout's separator, and those of its description."""

    layout: Pairs

    def _read_options(self, prompt: Prompt) -> None:
        _, questions = self.columns.distinct_questions
        names = [name for question in questions for name in self.layout.prompt.names(question)]
        offered = self.columns.option_places
        is_named = np.array(list(map(bool, names)), bool)[offered]
        if not is_named.any():
            return
        named, firsts, numbers = np.unique(offered[is_named], return_index=True, return_inverse=True)
        names = [names[place] for place in named]
        descriptions = self.options[is_named][firsts]
        name_ids, name_sizes, _ = self._tokenize.ends(names, self.settings.max_option)

        pool = np.concatenate([self.pool, name_ids, [self.layout.separator]])
        name_starts = len(self.pool) + ragged.offsets_of(name_sizes)[:-1]
        ones = np.ones_like(name_sizes)
        part_starts = np.stack([name_starts, ones * (len(pool) - 1), self.starts[descriptions]], 1)
        part_sizes = np.stack([name_sizes, ones, self.lengths[descriptions]], 1)
        joined = pool[ragged.ranges(part_starts.ravel(), part_sizes.ravel())].astype(self.pool.dtype)
        sizes = part_sizes.sum(1)

        self.options[is_named] = len(self.texts) + numbers
        self.texts = self.texts + [name + self.texts[text] for name, text in zip(names, descriptions)]
        self.starts = np.append(self.starts, len(self.pool) + ragged.offsets_of(sizes)[:-1])
        self.pool = np.append(self.pool, joined)
        self.lengths = np.append(self.lengths, sizes)
        self.whole_lengths = np.append(self.whole_lengths, name_sizes + 1 + self.whole_lengths[descriptions])
        self._unknown = np.append(self._unknown, ragged.sums(joined == self._tokenize.unknown_id, sizes))
