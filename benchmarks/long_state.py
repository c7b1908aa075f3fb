"""One training step on a long state with 64 questions: peak memory against the state's length."""

from . import inputs
from .memory import measure

_SETUP = """
import jev_dataset
from processors import ByteTokenizer, JevCollator, JevProcessor, PackedDecisionModel
from processors.training.setup import tiny_backbone
processor = JevProcessor(ByteTokenizer(), max_len=40_000, max_state=32_768)
model = PackedDecisionModel.from_backbone(tiny_backbone(processor), processor).train()
questions = {{str(n): dict(type="noul", instructions=f"Is line {{n}} late?", label=n % 2 == 0) for n in range(64)}}
rows = processor.encode_dataset(jev_dataset.load([dict(state="x" * {length}, questions=questions)]))["train"]
"""
_STEP = "loss = model(**JevCollator(processor)(list(rows))).loss; loss.backward(); assert loss.isfinite()"


def main():
    inputs.one_core()
    for length in (1, 8192, 16_384, 32_768):
        _, cpu, peak = measure(_SETUP.format(length=length), _STEP)
        inputs.report(state_tokens=length, cpu_s=cpu, peak_mb=peak)


if __name__ == "__main__":
    main()
