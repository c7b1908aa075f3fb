"""A layout decides each token's position and who sees it. These are the values of `option_layout`."""

from typing import NamedTuple

import numpy as np

from .. import ragged
from .markers import DECIDE, EMPTY, INSTRUCTIONS, OPTION, SCORE, STATE, Frame
from .prompts import Prompt, SentencePrompt
from .spans import Spans


class Arranged(NamedTuple):
    """The arrays that the model reads, one entry a token, and where the parts are in them."""

    arrays: dict[str, np.ndarray]
    spans: Spans


class Layout:
    """The state is read once, and each question behind it sees the state and itself."""

    name: str
    isolates_options: bool
    reads_texts_apart = False  # then a text has one vector, whatever is around it, and the backbone sees no marker
    prompt: type[Prompt] = Prompt

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def _side_by_side(self, kinds: np.ndarray) -> np.ndarray:
        """Which questions have options that see no other option. A score's levels keep their order."""
        return (kinds != SCORE) & self.isolates_options

    def place_options(self, sizes: np.ndarray, counts: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each option starts, from its question's first option; and the positions that each question's take.

        Args:
            sizes: Each option's tokens, with its two markers.
            counts, kinds: Each question's number of options, and its type.
        """
        apart, running = self._side_by_side(kinds), ragged.offsets_of(sizes)
        in_turn = running[:-1] - np.repeat(running[ragged.offsets_of(counts)[:-1]], counts)
        starts = np.where(np.repeat(apart, counts), 0, in_turn)
        return starts, ragged.maxima(starts + sizes, counts)

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        """The positions that each question takes, with its state. Sizes count tokens, markers included."""
        return states + instructions + self.place_options(options, counts, kinds)[1]

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        """`input_ids`, `position_ids`, and the three arrays that `rule.sees` reads, for a sequence or a pack.

        A part is a state or a question. Where options are isolated, a question's instructions, each option and its
        `<decide>` are parts of their own.
        """
        index = np.arange(len(ids))
        record_sizes = np.diff(spans.records, append=len(ids))
        part_start = np.repeat(spans.records, record_sizes)
        last_viewer = part_start + np.repeat(record_sizes, record_sizes) - 1
        positions, decide_index = index - part_start, index.copy()

        record_start = part_start[spans.questions]
        state_size = spans.questions[np.searchsorted(spans.questions, record_start)] - record_start
        sizes = spans.decides - spans.questions + 1
        inside = ragged.ranges(spans.questions, sizes)
        part_start[inside] = np.repeat(spans.questions, sizes)
        last_viewer[inside] = decide_index[inside] = np.repeat(spans.decides, sizes)
        positions[inside] = inside + np.repeat(state_size - spans.questions, sizes)

        counts, sizes = spans.option_counts, spans.option_ends - spans.options + 1
        starts, widths = self.place_options(sizes, counts, kinds)
        first_position = positions[spans.options[ragged.offsets_of(counts)[:-1]]]
        positions[ragged.ranges(spans.options, sizes)] = ragged.ranges(
            np.repeat(first_position, counts) + starts, sizes
        )
        positions[spans.decides] = first_position + widths

        apart = self._side_by_side(kinds)
        chosen = np.repeat(apart, counts)
        inside = ragged.ranges(spans.options[chosen], sizes[chosen])
        part_start[inside] = np.repeat(spans.options[chosen], sizes[chosen])
        last_viewer[inside] = np.repeat(spans.option_ends[chosen], sizes[chosen])
        part_start[spans.decides[apart]] = spans.decides[apart]
        arrays = {
            "input_ids": ids,
            "position_ids": positions,
            "part_start": part_start,
            "last_viewer": last_viewer,
            "decide_index": decide_index,
        }
        return Arranged(arrays, spans)


class Sequential(Layout):
    """Each option sees the options before it."""

    name, isolates_options = "sequential", False


class Isolated(Layout):
    """Options see neither each other nor their order."""

    name, isolates_options = "isolated", True


class BiEncoder(Layout):
    """The state, the instructions and each option see only themselves, and each starts at position 0.

    The tokenizer's own frame replaces the markers. An empty text or a `<decide>` becomes one slot that is not read.
    """

    name, isolates_options, reads_texts_apart, prompt = "bi-encoder", True, True, SentencePrompt

    def positions_needed(
        self, states: np.ndarray, instructions: np.ndarray, options: np.ndarray, counts: np.ndarray, kinds: np.ndarray
    ) -> np.ndarray:
        longest = np.maximum(instructions, ragged.maxima(options, counts)) - 2
        return np.maximum(states - 1, longest) + self.frame.size

    def arrange(self, ids: np.ndarray, spans: Spans, kinds: np.ndarray) -> Arranged:
        """As for the other layouts, and `roles`, which tells the head what each text is."""
        groups = [spans.records, spans.questions, spans.options, spans.decides]
        marked = np.concatenate(groups)
        order = np.argsort(marked, kind="stable")
        marked, roles = marked[order], np.repeat([STATE, INSTRUCTIONS, OPTION, DECIDE], list(map(len, groups)))[order]
        lengths = np.diff(marked, append=len(ids)) - 1 - (roles == OPTION)
        read = (lengths > 0) | (roles == STATE)
        sizes = np.maximum(1, (lengths + self.frame.size) * read)
        starts = ragged.offsets_of(sizes)[:-1]
        ends = starts + sizes - 1

        tokens = np.full(sizes.sum(), self.frame.filler, np.int64)
        tokens[ragged.ranges(starts + len(self.frame.before), lengths)] = ids[ragged.ranges(marked + 1, lengths)]
        tokens[starts[read, None] + np.arange(len(self.frame.before))] = self.frame.before
        tokens[ends[read, None] - np.arange(len(self.frame.after))] = self.frame.after[::-1]

        decides, is_option = starts[roles == DECIDE], roles == OPTION
        placed = Spans(
            starts[roles == STATE],
            starts[roles == INSTRUCTIONS],
            decides,
            starts[is_option],
            ends[is_option],
            spans.option_counts,
        )
        index, part_start = np.arange(len(tokens)), np.repeat(starts, sizes)
        decide_index, question_sizes = index.copy(), decides - placed.questions + 1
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


LAYOUTS = {layout.name: layout for layout in (Sequential, Isolated, BiEncoder)}
