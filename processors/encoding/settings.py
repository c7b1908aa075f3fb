"""The settings that decide which tokens a record becomes."""

from collections.abc import Collection
from dataclasses import dataclass

from jev_dataset.errors import setting

from ..methods import layout_names

# Stored in saved processors and in every sequence. A change to the tokens or the columns raises it.
ENCODING_VERSION = 3
PROCESSOR_VERSION = 5
_CHOICES: dict[str, Collection[str]] = {
    "truncate": ("tail", "head", "middle"),
    "on_overflow": ("raise", "skip"),
}


@dataclass(frozen=True)
class Settings:
    max_len: int
    max_state: int
    max_option: int
    max_positions: int | None
    option_layout: str
    truncate: str
    on_overflow: str

    def __post_init__(self) -> None:
        for name, allowed in {"option_layout": layout_names(), **_CHOICES}.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{setting(name)} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        for name in ("max_len", "max_state", "max_option", "max_positions"):
            value = getattr(self, name)
            if not (isinstance(value, int) and value > 0) and not (value is None and name == "max_positions"):
                raise ValueError(f"{setting(name)} must be a positive whole number, not {value!r}")
