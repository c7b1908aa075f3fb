"""The client's side of the Hub test. It runs in its own process, since the endpoint is read at import."""

import json
import os
import sys
from pathlib import Path

import datasets
import pytest
from huggingface_hub import HfApi, constants

import jev_dataset
from processors import JevProcessor, Predictor
from processors.cli.main import main

from . import corpus_guide
from .records import TICKET, exactly, make_records, noul, read, write
from .zoo import make_tokenizer, save_backbone

REMOTE_CODE = """
from transformers import LlamaConfig, LlamaModel

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaModel):
    config_class = Config
"""

datasets.config.USE_PARQUET_EXPORT = False
corpus_guide.run()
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

base = save_backbone("llama", "base")
api.create_repo("org/base")
pinned = api.upload_folder(repo_id="org/base", folder_path=base).oid
push = ["--max-steps", "2", "--save-steps", "1", "--push-to-hub", "--hub-token", "hf_secret", "--hub-model-id"]
assert main(["train", "data", "--backbone", "org/base", "-o", "lora", "--lora-rank", "2", *push, "org/lora"]) == 0
wanted = Predictor.from_pretrained("lora")(TICKET)["answers"]
api.upload_folder(repo_id="org/base", folder_path=save_backbone("llama", "base", initializer_range=0.3))
assert json.loads(Path("lora/adapter_config.json").read_text())["revision"] == pinned
assert Predictor.from_pretrained("org/lora")(TICKET)["answers"] == wanted
for flags, revision in [([], None), (["--lora-rank", "2", "--hub-revision", "try"], "try")]:
    assert main(["train", "data", "--backbone", os.path.abspath(base), "-o", "again", *push, "org/lora", *flags]) == 0
    found = Predictor.from_pretrained("org/lora", revision=revision)(TICKET)["answers"]
    assert found == Predictor.from_pretrained("again")(TICKET)["answers"]
assert Predictor.from_pretrained("org/lora")(TICKET)["answers"] != found

Path(base, "own.py").write_text(REMOTE_CODE)
config = json.loads(Path(base, "config.json").read_text())
mapped = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
Path(base, "config.json").write_text(json.dumps({**config, **mapped}))
api.create_repo("org/remote")
pinned = api.upload_folder(repo_id="org/remote", folder_path=base).oid
assert (
    main(["train", "data", "--backbone", "org/remote", "-o", "remote", "--max-steps", "1", "--trust-remote-code"]) == 0
)
api.upload_file(path_or_fileobj=b"raise SystemExit(3)", path_in_repo="own.py", repo_id="org/remote")
origin = json.loads(Path("remote/config.json").read_text())["remote_code"]
assert origin == {"name": "org/remote", "revision": pinned, "code_revision": pinned}
Predictor.from_pretrained("remote", trust_remote_code=True)

constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
assert read("org/set") == read("org/set", streaming=True) == second
assert main(["validate", "org/raw", "--config", "a"]) == 0
with pytest.raises(FileNotFoundError, match="not a cached Hub data set"):
    jev_dataset.load("org/other")
with pytest.raises(FileNotFoundError, match="not in the cache"):
    Predictor.from_pretrained("org/never")
print("all checked")
