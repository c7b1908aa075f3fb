"""How far llama.cpp's probabilities are from `Predictor`'s, for a new letters model from a real backbone."""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from . import inputs


def main():
    parser = inputs.parser(__doc__, reference="convert_hf_to_gguf.py")
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    inputs.one_core()
    import numpy as np
    import xllamacpp

    from jev_dataset.records.questions import bare_question
    from processors import JevProcessor, PackedDecisionModel, Predictor, export

    processor = JevProcessor.from_backbone(args.backbone, option_layout="letters")
    predictor = Predictor(PackedDecisionModel.from_backbone(args.backbone, processor), processor)
    with tempfile.TemporaryDirectory() as scratch:
        model, converted, decider = (str(Path(scratch, name)) for name in ("model", "converted.gguf", "decider.gguf"))
        predictor.save_pretrained(model)
        subprocess.run([sys.executable, args.reference, model, "--outtype", "f32", "--outfile", converted], check=True)
        export(predictor, decider, gguf=converted)
        params = xllamacpp.CommonParams()
        params.model.path = decider
        params.n_ctx = 2048
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
        server = xllamacpp.Server(params)

    def shares(answer):
        return np.array(list(answer["probabilities"].values()) if "probabilities" in answer else answer["noul"])

    gaps = []
    for path in sorted((args.data / "mix").glob("*.jsonl.gz")):
        with gzip.open(path) as file:
            record = json.loads(file.readline())
        asked = {question.name: bare_question(question) for question in predictor.parse(record)[0].questions[:2]}
        request = {"state": record["state"], "questions": asked}
        theirs = server.handle_systemone(request)
        if "answers" not in theirs:
            inputs.report(task=path.name, refused=theirs)
            continue
        for name, answer in predictor(request)["answers"].items():
            gaps.append(np.abs(shares(answer) - shares(theirs["answers"][name])).max())
    inputs.report(questions=len(gaps), median_gap=float(np.median(gaps)), gaps=np.sort(gaps)[-5:].round(5).tolist())


if __name__ == "__main__":
    main()
