"""Chooses which sequences share a token budget."""

from collections import deque
from collections.abc import Sequence

_CANDIDATES = 256


def _best_fill(room: int, lengths: list[int]) -> list[int]:
    """Return the subset of `lengths` with the largest sum within `room`.

    Bit n of a `reachable` says that n is a sum.
    """
    reachable = [1]
    within = (1 << (room + 1)) - 1
    for length in lengths:
        if reachable[-1] >> room:
            break
        reachable.append((reachable[-1] | reachable[-1] << length) & within if length <= room else reachable[-1])
    total = reachable[-1].bit_length() - 1
    chosen = []
    for index in reversed(range(len(reachable) - 1)):
        if not reachable[index] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return chosen[::-1]


def fill_bins(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Return groups of indices whose lengths sum to at most `budget`. A longer one gets a group to itself.

    They are taken nearly in order, so that shuffled data stays shuffled; sorting by length would make each step see
    one kind of record. Half of a bin is filled in strict order, and the rest by an exact search of the next ones.
    """
    waiting = deque(range(len(lengths)))
    bins = []
    while waiting:
        members = [waiting.popleft()]
        room = budget - lengths[members[0]]
        while waiting and room - lengths[waiting[0]] >= min(budget // 2, 16 * lengths[waiting[0]]):
            room -= lengths[waiting[0]]
            members.append(waiting.popleft())
        candidates = [waiting.popleft() for _ in range(min(_CANDIDATES, len(waiting)))]
        chosen = set(_best_fill(max(room, 0), [lengths[index] for index in candidates]))
        members += [index for place, index in enumerate(candidates) if place in chosen]
        waiting.extendleft(reversed([index for place, index in enumerate(candidates) if place not in chosen]))
        bins.append(members)
    return bins


def fullness(lengths: Sequence[int], budget: int) -> float:
    """Return the share of the bins' room that holds tokens, leaving out the last bin, which takes what remains."""
    sizes = [sum(lengths[index] for index in members) for members in fill_bins(lengths, budget)]
    sizes = sizes[:-1] or sizes
    return sum(sizes) / sum(max(size, budget) for size in sizes)


def fitting_budget(lengths: Sequence[int], target: int) -> int:
    """Return the multiple of 16 nearest to `target` at which these lengths fill 99% of each bin, or else the best.

    Records of 450 tokens fill only 88% of 1,024, whatever the algorithm, but 99% of 912.
    """
    budgets = sorted(range(target * 3 // 64 * 16, target * 3 // 2 + 1, 16), key=lambda budget: abs(budget - target))
    best = (0.0, target)
    for budget in filter(None, budgets):
        best = max(best, (fullness(lengths, budget), budget))
        if best[0] >= 0.99:
            break
    return best[1]
