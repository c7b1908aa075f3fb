"""A readout turns a backbone and a batch into each option's logit. A layout names the one that it needs."""

from .base import Readout
from .letters import Letters
from .likelihood import Likelihood
from .passages import PassageReadout
from .pointer import Pointer
from .similarity import Similarity

READOUTS: dict[str, type[Readout]] = {
    "pointer": Pointer,
    "similarity": Similarity,
    "passages": PassageReadout,
    "likelihood": Likelihood,
    "letters": Letters,
}
