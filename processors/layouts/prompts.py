"""A prompt decides what a model reads: which tokens are the markers, whether bos comes first, and every word."""

from jev_dataset.records.values import Json

from .rendering import render


class Prompt:
    """K2-Type's prompt. Another one overrides what differs, and is listed in `PROMPTS`."""

    name = "k2-type"
    marker_tokens = tuple(f"reserved_special_token_{number}" for number in range(100, 105))
    starts_with_bos = True

    def state(self, value: Json) -> str:
        return render(value)

    def instructions(self, value: Json) -> str:
        return render(value)

    def option(self, kind: str, name: str, description: Json) -> str:
        """A noul's options come here with the names "false" and "true"."""
        if kind == "score":
            return render(description)
        if description in (None, "", [], {}):
            return name
        text = render(description)
        return f"{name}: {text.strip() if kind == 'noul' else text}"


DEFAULT_PROMPT = Prompt()
PROMPTS = {prompt.name: prompt for prompt in (DEFAULT_PROMPT,)}
