"""A chat model, through transformers' decision pipeline, which reads the logits of a letter for each option."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from jev_dataset.io.digests import digest_of
from jev_dataset.records.values import Json, JsonObject, encode

from ...backbones.files import hub_options
from ...encoding.mapped import load_tokenizer
from .remote import Refused, RemoteTeacher


class ChatTeacher(RemoteTeacher):
    def __init__(self, name: str, device: str | None = None, **options: Any) -> None:
        super().__init__()
        if not find_spec("transformers.decision"):
            raise OSError("asking a chat model needs transformers 5.27 or later")
        tokenizer = load_tokenizer(name, **hub_options(**options))
        if not tokenizer.chat_template:
            raise ValueError(f"{name} is neither a trained decision model, a sentence encoder, nor a chat model")
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        defaults = {"trust_remote_code": False, "dtype": "float32" if device == "cpu" else "auto"}
        # Given a name, the pipeline takes some plain checkpoints for decision models, and builds a huge random one.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_safetensors=True, **defaults | options)
        self._pipeline = transformers.pipeline("decision", model=model, tokenizer=tokenizer, device=device)
        sample = [each.flatten()[:: 1 + each.numel() // 16].float().tolist() for each in model.state_dict().values()]
        self.name, self.version = name, digest_of([encode(sample)])

    def _ask(self, state: Json, questions: JsonObject) -> Mapping[str, Any]:
        try:
            return self._pipeline({"state": state, "questions": questions})
        except ValueError as error:
            raise Refused(str(error).splitlines()[0]) from None
