"""The client's side of the Hub test. It runs in its own process, since the endpoint is read at import."""

import json
import sys
from pathlib import Path

import datasets
import pytest
from huggingface_hub import HfApi

import jev_dataset
from processors import JevProcessor, Predictor
from processors.cli.main import main

from .records import TICKET, exactly, make_records, noul, read, write
from .zoo import make_tokenizer

datasets.config.USE_PARQUET_EXPORT = False
api, first, second = HfApi(), [TICKET, *make_records(30)], make_records(5, seed=1)

Path("data").mkdir()
write("data/train.jsonl", first)
write("data/test.jsonl", second)
assert main(["push", "data", "org/set"]) == 0
assert main(["push", "data", "org/set", "--dry-run", "dry"]) == 0
for path in Path("dry").rglob("*.*"):
    assert (
        Path(api.hf_hub_download("org/set", str(path.relative_to("dry")), repo_type="dataset")).read_bytes()
        == path.read_bytes()
    )
plain = datasets.load_dataset("org/set")
assert exactly([jev_dataset.to_record(row) for row in plain["train"]]) == exactly(first)
processor = JevProcessor(make_tokenizer())
assert list(processor.encode_dataset(plain)["test"]) == list(
    processor.encode_dataset(jev_dataset.load(second))["train"]
)

old = api.dataset_info("org/set").sha
for streaming in (False, True):
    assert exactly(read("org/set", streaming=streaming)) == exactly(first)
assert main(["push", "data/test.jsonl", "org/set"]) == 0
for streaming in (False, True):
    assert list(jev_dataset.load("org/set", streaming=streaming)) == ["train"]
    assert read("org/set", streaming=streaming) == second
    assert read("org/set", streaming=streaming, revision=old) == first


def upload(path, text):
    api.upload_file(path_or_fileobj=text.encode(), path_in_repo=path, repo_id="org/raw", repo_type="dataset")


api.create_repo("org/raw", repo_type="dataset")
upload(
    "README.md",
    "---\nconfigs:\n- config_name: a\n  data_files: a.jsonl\n- config_name: b\n  data_files: b.jsonl\n---\n",
)
upload("b.jsonl", json.dumps(noul()) + "\n{oops\n")
for label in (True, False):
    upload("a.jsonl", json.dumps({**noul(label=None), "expected": {"q": label}}))
    for streaming in (False, True):
        assert read("org/raw", config="a", streaming=streaming) == [noul(label=label)]
        rows = datasets.load_dataset("jev", data_files="hf://datasets/org/raw/a.jsonl", streaming=streaming)
        assert [jev_dataset.to_record(row) for row in rows["train"]] == [noul(label=label)]
with pytest.raises(jev_dataset.JevError, match="choose a config"):
    jev_dataset.load("org/raw")
with pytest.raises(jev_dataset.JevError, match=r"b\.jsonl, line 2: broken JSON"):
    jev_dataset.load("org/raw", "b")
with pytest.raises(FileNotFoundError, match="org/none"):
    jev_dataset.load("org/none")
assert main(["validate", "org/raw", "--config", "a"]) == 0
assert main(["validate", "org/raw", "--config", "b"]) == 1

api.create_repo("org/model")
api.upload_folder(repo_id="org/model", folder_path=sys.argv[1])
assert (
    Predictor.from_pretrained("org/model")(TICKET)["answers"]
    == Predictor.from_pretrained(sys.argv[1])(TICKET)["answers"]
)
assert (
    main(
        [
            "train",
            "data",
            "--init-from",
            "org/model",
            "-o",
            "next",
            "--max-steps",
            "1",
            "--save-strategy",
            "no",
            "--push-to-hub",
            "--hub-model-id",
            "org/next",
        ]
    )
    == 0
)
assert Predictor.from_pretrained("org/next")(TICKET)["answers"] == Predictor.from_pretrained("next")(TICKET)["answers"]
assert "## Metrics" in Path(api.hf_hub_download("org/next", "README.md")).read_text()
print("all checked")
