"""The one definition of who sees whom. Every way of running attention derives from `sees`.

             state  q1  opt opt dec  q2 ...        state  q1  opt opt dec
state          #                                     #
q1             #    #                                #    #
opt            #    #   #                            #    #   #
opt            #    #   #   #                        #    #       #
dec            #    #   #   #   #                    #    #   #   #   #
q2             #                     #
             sequential options                    isolated options
"""

from typing import Any, NamedTuple


class Structure(NamedTuple):
    """Four numbers for each token, as arrays or tensors of one shape.

    A token is seen by the run of tokens from `first_viewer` to `last_viewer`, and by its question's `<decide>`.
    The run starts at the token itself in a decoder, and at the start of its part in an encoder.
    """

    first_viewer: Any
    last_viewer: Any
    decide_index: Any
    position: Any

    def at(self, index: Any) -> "Structure":
        return Structure(*(values[index] for values in self))


def sees(query: Any, query_position: Any, key: Structure, reach: int | None = None) -> Any:
    """Whether the token at index `query` may attend to `key`. `reach` is a sliding window, counted in positions."""
    allowed = ((key.first_viewer <= query) & (query <= key.last_viewer)) | (query == key.decide_index)
    return allowed if reach is None else allowed & (abs(query_position - key.position) <= reach)


def may_be_seen(start: Any, stop: Any, key: Structure) -> Any:
    """Whether any query from `start` up to `stop` sees `key`, windows aside. It lets a kernel skip the rest."""
    in_run = (key.first_viewer < stop) & (start <= key.last_viewer)
    return in_run | ((start <= key.decide_index) & (key.decide_index < stop))
