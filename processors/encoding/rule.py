"""The one definition of who sees whom. Every way of running attention derives from `sees`.

       state q1 opt opt dec q2     state q1 opt opt dec q2     state q1 opt opt dec q2
state    #                           #                           #
q1       #   #                       #   #                           #
opt      #   #   #                   #   #   #                           #
opt      #   #   #   #               #   #       #                           #
dec      #   #   #   #   #           #   #   #   #   #               #   #   #   #
q2       #                  #        #                  #                           #
           options in turn            options side by side          every text apart
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import torch

Array = TypeVar("Array", "np.ndarray", "torch.Tensor")


@dataclass(frozen=True)
class Structure(Generic[Array]):
    """Four numbers for each token, as arrays or tensors of one shape.

    A token is seen by the run of tokens from `first_viewer` to `last_viewer`, and by its question's `<decide>`.
    The run starts at the token itself in a decoder, and at the start of its part in an encoder.
    """

    first_viewer: Array
    last_viewer: Array
    decide_index: Array
    position: Array

    def __iter__(self) -> Iterator[Array]:
        return iter((self.first_viewer, self.last_viewer, self.decide_index, self.position))

    def at(self, index: Any) -> "Structure[Array]":
        return Structure(*(values[index] for values in self))


def sees(query: Array, query_position: Array | None, key: Structure[Array], reach: int | None = None) -> Array:
    """Tell whether the token at index `query` may attend to `key`.

    `reach` is a sliding window, counted in positions.
    """
    allowed = ((key.first_viewer <= query) & (query <= key.last_viewer)) | (query == key.decide_index)
    if reach is None or query_position is None:
        return allowed
    return allowed & (abs(query_position - key.position) <= reach)


def may_be_seen(start: Array | int, stop: Array | int, key: Structure[Array]) -> Array:
    """Tell whether any query from `start` up to `stop` sees `key`, windows aside. It lets a kernel skip the rest."""
    in_run = (key.first_viewer < stop) & (start <= key.last_viewer)
    return in_run | ((start <= key.decide_index) & (key.decide_index < stop))
