"""Makes a GGUF file from llama.cpp's converter a decision model, for the System One route of its server."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import PreTrainedModel

from jev_dataset.display import Block, Result, paragraph
from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike, refuse_overwrite, staged_file
from jev_dataset.records.questions import KINDS

from ..backbones import UnsupportedBackbone
from ..options import ModelArguments
from ..predictor import Model, Predictor

if TYPE_CHECKING:
    from gguf import GGUFReader

_COMPARED = 7  # matrices at each end, which is a whole layer of most models
_HEAD_ROWS = 256  # most vocabularies have the letters among these
_ROUNDING = {"F32": 0, "F16": 2**-11, "BF16": 2**-8}
_ROUTE = "systemone"


class Decider:
    """How llama.cpp asks a model. It is built from a `Predictor`, and refuses one that would answer otherwise there.

    Attributes:
        kind: llama.cpp's name for the way in which the answer is read.
        template: The Jinja template of a question's prompt.
    """

    kind: str
    template: str

    def __init__(self, predictor: Predictor) -> None:
        policy = predictor.policy
        measurements = (measurement for by_cut in policy.measurements.values() for measurement in by_cut.values())
        causes = {
            f"it was trained with {setting('class_weight')}": policy.offsets,
            "its options were renamed": predictor.processor.renames,
            "some of its questions have a temperature of their own": any(each.temperature for each in measurements),
        }
        for cause, holds in causes.items():
            if holds:
                raise self.refusal(cause)

    @staticmethod
    def refusal(cause: str) -> UnsupportedBackbone:
        return UnsupportedBackbone(f"llama.cpp would not answer as this model does, since {cause}")


@dataclass(repr=False)
class Converted(Result):
    """`max_state` is the number of tokens at which `Predictor` cuts a state. llama.cpp cuts none."""

    output: str
    max_state: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _blocks(self) -> Iterator[Block]:
        yield paragraph(
            f"Wrote {self.output}, which llama-server answers with at /v1/{_ROUTE}. Its answers have no needs_review, "
            f"so no threshold vouches for them. It cuts no state, and Predictor does at {self.max_state:,} tokens."
        )


def _check_weights(reader: "GGUFReader", architecture: str, backbone: PreTrainedModel, name: PathLike) -> None:
    """Refuse a file of other weights, such as those before training. The converter may reorder a matrix's entries."""
    import gguf

    known = {text: kind for kind, text in gguf.MODEL_ARCH_NAMES.items()}
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    stored = {key: tensor for key, tensor in tensors.items() if key.startswith("blk.")}
    pairs = []
    if architecture in known:
        names = gguf.get_tensor_name_map(known[architecture], backbone.config.get_text_config().num_hidden_layers)
        matrices = ((names.get_name(key, [".weight"]), ours) for key, ours in backbone.named_parameters())
        pairs = [(stored[key], ours) for key, ours in matrices if key in stored and ours.dim() == 2]
    pairs = [(theirs, ours) for theirs, ours in pairs if theirs.tensor_type.name in _ROUNDING]
    if not pairs:
        warn(f"{name} is quantised or new to the gguf package, so its weights were not compared with the model's.")
    compared = [(theirs, theirs.data, ours) for theirs, ours in pairs[:_COMPARED] + pairs[_COMPARED:][-_COMPARED:]]
    head = tensors.get("output.weight") or tensors.get("token_embd.weight")
    if pairs and head and head.tensor_type.name in _ROUNDING:
        compared.append((head, head.data[:_HEAD_ROWS], backbone.get_output_embeddings().weight[:_HEAD_ROWS]))
    for theirs, data, ours in compared:
        given = np.sort(gguf.dequantize(data, theirs.tensor_type).astype(np.float32), None)
        wanted = np.sort(ours.detach().float().cpu().numpy(), None)
        if given.shape != wanted.shape or not np.allclose(given, wanted, _ROUNDING[theirs.tensor_type.name], 1e-7):
            advice = "convert this model's folder, with any adapter merged"
            raise ValueError(f"{name} holds other weights than the model, in {theirs.name}; {advice}")


def write_decider(model: Model, output: PathLike, converted: PathLike, model_args: ModelArguments) -> Converted:
    """Copy a converted model, with the keys that make it a decision model."""
    if not find_spec("gguf"):
        raise OSError("writing a GGUF file needs gguf: pip install 'jev-dataset[gguf]'")
    import gguf
    from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

    if not os.fspath(output).lower().endswith(".gguf"):
        raise ValueError(f"the output's name must end in .gguf, and {output} does not")
    refuse_overwrite(output, [converted])
    try:
        reader = gguf.GGUFReader(converted)
        fields = reader.fields
        architecture = fields["general.architecture"].contents()
    except (ValueError, LookupError) as error:
        raise ValueError(f"{converted} is not a whole GGUF file: {error}") from None
    if "split.count" in fields:
        raise ValueError(f"{converted} is one part of a model; join the parts with llama-gguf-split --merge")
    predictor = Predictor.open(model, model_args)
    processor = predictor.processor
    if (decider_class := processor.method.gguf_class()) is None:
        raise UnsupportedBackbone(f"the {processor.option_layout} layout cannot be exported to llama.cpp")
    decider = decider_class(predictor)
    _check_weights(reader, architecture, predictor.model.backbone, converted)

    prefix = f"{architecture}.decision."
    text, number = gguf.GGUFValueType.STRING, gguf.GGUFValueType.FLOAT32
    templates = fields["tokenizer.chat_templates"].contents() if "tokenizer.chat_templates" in fields else []
    added = {
        f"{prefix}type": MetadataDetails(text, decider.kind),
        f"tokenizer.chat_template.{_ROUTE}": MetadataDetails(text, decider.template),
        "tokenizer.chat_templates": MetadataDetails(gguf.GGUFValueType.ARRAY, sorted({*templates, _ROUTE})),
    }
    for kind, temperature in zip(KINDS, predictor.policy.temperature_of(np.arange(len(KINDS))).tolist()):
        added[f"{prefix}temperature.{kind}"] = MetadataDetails(number, temperature)
    with staged_file(output) as path:
        writer = gguf.GGUFWriter(path, architecture, endianess=reader.endianess)
        writer.data_alignment = reader.alignment
        copy_with_new_metadata(reader, writer, added, [key for key in fields if key.startswith(prefix)])
    return Converted(os.fspath(output), processor.settings.max_state)
