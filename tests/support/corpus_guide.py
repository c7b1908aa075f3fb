"""Runs the Python of docs/corpus.md, with three data sets on the Hub that the environment names."""

import io
import os
import re
from pathlib import Path

import datasets
import pytest
from huggingface_hub import HfApi

from processors import Predictor

from .classifiers import save_classifier
from .records import ROOT, flat, noul, write


def publish(name, splits):
    HfApi().create_repo(name, repo_type="dataset")
    for split, rows in splits.items():
        rows.to_parquet(content := io.BytesIO())
        place = f"data/{split}-00000-of-00001.parquet"
        HfApi().upload_file(path_or_fileobj=content.getvalue(), path_in_repo=place, repo_id=name, repo_type="dataset")


def run():
    reviews = datasets.Dataset.from_list([{"text": f" Review number {n} of it", "label": n % 2} for n in range(12)])
    reviews = reviews.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    quiz = [{"question": f"What is {n} and one?", "choices": ["none", f"{n} and one"], "answer": 1} for n in range(3)]
    quiz.append({"question": "Which is none?", "choices": ["none", "some"], "answer": 0})
    replies = [{"prompt": f"Say {n}", "chosen": str(n), "rejected": "No."} for n in range(5)]
    publish("org/reviews", {"train": reviews})
    publish("org/quiz", {"train": datasets.Dataset.from_list(quiz)})
    publish("org/replies", {"train": datasets.Dataset.from_list(replies)})
    os.makedirs("guide/data")
    os.chdir("guide")
    write("data/test.jsonl", [noul("Hi! REVIEW NUMBER 3 OF IT")])
    page = (ROOT / "docs" / "corpus.md").read_text()
    page = page.replace("cross-encoder/ms-marco-MiniLM-L6-v2", save_classifier("bert", Path("reranker"), ["LABEL_0"]))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert datasets.load_dataset("org/corpus").num_rows == {"train": 16, "validation": 4}
    card = Path(HfApi().hf_hub_download("org/corpus", "README.md", repo_type="dataset")).read_text()
    assert "| `reviews` | train | `CC-BY-4.0` | 12 | 1 | 0 | 0 | 11 |" in card
    assert names["trainer"].state.global_step == 2
    trainer = names["trainer"]
    trainer.args.hub_model_id = "org/general"
    trainer.processing_class = names["processor"]
    trainer.push_to_hub()
    assert not [name for name in HfApi().list_repo_files("org/general") if "trained_on" in name]
    pushed, local = (Predictor.from_pretrained(place)(noul())["answers"] for place in ("org/general", "out"))
    assert flat(pushed) == pytest.approx(flat(local), abs=1e-5)
    os.chdir("..")
