"""How a sentence-transformers repository turns a text into a vector, read from its own files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from jev_dataset.io.outputs import PathLike

from ...backbones.errors import UnsupportedBackbone
from ...backbones.files import find_file, refuse_static_embeddings
from ...options import LOCAL, Hub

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
