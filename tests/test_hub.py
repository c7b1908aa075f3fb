"""Data and models on a Hub on loopback, and the two guides that need one."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import datasets
import pytest
import torch
from huggingface_hub import HfApi, ModelCard, constants
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors import JevCollator, JevProcessor, Predictor
from processors.artifacts.folder import read_trained_on

from .support.processes import environment, free_port, python
from .support.records import ROOT, TICKET, exactly, flat, make_records, noul, read, write
from .support.sentences import save_sentence_encoder
from .support.zoo import make_tokenizer, save_backbone

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
EXAMPLE = {split: records[:24] for split, records in example_records().items()}
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaModel

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaModel):
    config_class = Config
"""
OWNERS = "---\nlicense: apache-2.0\ntags:\n- ours\n---\n# Our router\n\nWritten by its owner.\n"
KILLED_ONCE = """
import os, signal
from processors.inference.teacher import LocalTeacher
score = LocalTeacher._score
def dying(self, records, first):
    if first >= 3 and not os.path.exists("killed"):
        os.close(os.open("killed", os.O_CREAT | os.O_EXCL))
        os.kill(os.getpid(), signal.SIGKILL)
    with open("scored", "a") as log:
        log.write(f"{len(records)}\\n")
    return score(self, records, first)
LocalTeacher._score = dying
"""


def publish(hub, name, folder):
    return hub.create(name, {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()})


def answers(name, **options):
    return Predictor.from_pretrained(name, **options)(TICKET)["answers"]


def python_in(is_mixing):
    """The code of the corpus guide, before or after its part on mixing ends."""
    parts = (ROOT / "docs" / "corpora.md").read_text().split("## Push, and append")
    return re.findall(r"```python\n(.*?)```", parts[not is_mixing], re.DOTALL)


def test_a_branch_is_read_at_its_present_commit_and_offline_from_the_cache(hub, cli, monkeypatch):
    first, second = [TICKET, *make_records(30)], make_records(5, seed=1)
    jev_dataset.push(first, "org/set")
    processor = JevProcessor(make_tokenizer())
    plain, own = datasets.load_dataset("org/set"), jev_dataset.load(first)
    assert list(processor.encode_dataset(plain)["train"]) == list(processor.encode_dataset(own)["train"])
    old = hub.repos["org/set"].head
    assert exactly(read("org/set")) == exactly(first)
    cli("push", write("second.jsonl", second), "org/set")
    for streaming in (False, True):
        assert read("org/set", streaming=streaming) == second
        assert read("org/set", streaming=streaming, revision=old) == first
    card = "---\nconfigs:\n- config_name: a\n  data_files: a.jsonl\n- config_name: b\n  data_files: b.jsonl\n---\n"
    raw = hub.create("org/raw", {"README.md": card, "b.jsonl": json.dumps(noul()) + "\n{oops\n"})
    for label in (True, False):
        raw.put({"a.jsonl": json.dumps({**noul(label=None), "expected": {"q": label}})})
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
    cli("validate", "org/raw", "--config", "b", status=1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert read("org/set") == read("org/set", streaming=True) == second
    cli("validate", "org/raw", "--config", "a")
    with pytest.raises(FileNotFoundError, match="not a cached Hub data set"):
        jev_dataset.load("org/never-loaded")
    with pytest.raises(FileNotFoundError, match="not in the cache"):
        Predictor.from_pretrained("org/never")


def test_a_models_push_keeps_the_owners_card_and_nothing_private(hub, trained):
    publish(hub, "org/model", trained)
    assert answers("org/model") == answers(trained)
    repository = hub.create("org/next", {"README.md": OWNERS, "LICENSE": "theirs"})
    private = {
        split: [{**record, "source": "/home/lab/secret.csv"} for record in rows] for split, rows in EXAMPLE.items()
    }
    private["test"] += [{**noul(str(n)), "questions": {"team": noul()["questions"]["q"]}} for n in range(4)]
    for _ in range(2):
        options = {"max_steps": 1, "push_to_hub": True, "hub_model_id": "org/next", "hub_token": "hf_secret"}
        run = processors.train(private, init_from="org/model", output_dir="next", **options)
    assert answers("org/next") == answers("next") and "/home/lab/secret.csv" in run.record["metrics"]["by"]["source"]
    card = ModelCard(repository.files["README.md"].decode())
    assert (card.data.license, card.data.base_model, card.data.tags) == (
        "apache-2.0",
        "org/model",
        ["ours", "jev", "decision"],
    )
    assert card.text.startswith("# Our router\n\nWritten by its owner.\n") and card.text.count("## Metrics") == 1
    assert [name for name, content in repository.files.items() if b"secret" in content] == []
    assert "LICENSE" in repository.files and not [name for name in repository.files if "trained_on" in name]


def test_main_gets_only_a_finished_model_and_no_upload_holds_up_a_step(hub, trained, backbone):
    class Releasing(TrainerCallback):
        def on_train_end(self, *_, **__):
            self.was_held = not ended.is_set() and len(repository.sizes) == 0
            ended.set()

    repository, ended = publish(hub, "org/model", trained), threading.Event()
    good = repository.head
    hub.before_commit = lambda: not ended.wait(20) and 500
    options = {"max_steps": 4, "save_steps": 1, "save_total_limit": 1, "push_to_hub": True, "hub_model_id": "org/model"}
    with pytest.raises(ValueError, match="diverged"):
        processors.train(EXAMPLE, backbone, "out", learning_rate=1e12, callbacks=[releasing := Releasing()], **options)
    assert releasing.was_held and repository.head == good != repository.branches["in-progress"]
    assert not [name for name in os.listdir("out") if name.startswith(".")]


def test_adapters_and_remote_code_are_pinned(hub, cli):
    for split, records in EXAMPLE.items():
        write(f"{split}.jsonl", records)
    base = save_backbone("llama", "base")
    pinned = publish(hub, "org/base", base).head
    train = ["train", "train.jsonl", "--max-steps", "2", "--save-steps", "1", "--backbone"]
    push = ["--push-to-hub", "--hub-model-id", "org/lora"]
    cli(*train, "org/base", "-o", "lora", "--lora-rank", "2", *push)
    wanted = answers("lora")
    HfApi().upload_folder(repo_id="org/base", folder_path=save_backbone("llama", "base", initializer_range=0.3))
    assert json.loads(Path("lora/adapter_config.json").read_text())["revision"] == pinned
    assert answers("org/lora") == wanted
    for flags, revision in [([], None), (["--lora-rank", "2", "--hub-revision", "try"], "try")]:
        cli(*train, os.path.abspath(base), "-o", "again", *push, *flags)
        assert answers("org/lora", revision=revision) == answers("again")
    assert answers("org/lora") != answers("again")
    assert ModelCard(hub.repos["org/lora"].files["README.md"].decode()).data.base_model is None

    Path(base, "own.py").write_text(REMOTE_CODE)
    mapped = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    Path(base, "config.json").write_text(json.dumps({**json.loads(Path(base, "config.json").read_text()), **mapped}))
    remote = publish(hub, "org/remote", base)
    pinned = remote.head
    cli(*train, "org/remote", "-o", "remote", "--trust-remote-code")
    remote.put({"own.py": "raise SystemExit(3)"})
    origin = json.loads(Path("remote/config.json").read_text())["remote_code"]
    assert origin == {"name": "org/remote", "revision": pinned, "code_revision": pinned}
    Predictor.from_pretrained("remote", trust_remote_code=True)


def test_the_stock_trainer_publishes_no_hash_of_a_state(hub, trained):
    predictor = Predictor.from_pretrained(trained)
    processor, collator = predictor.processor, JevCollator(predictor.processor)
    pushing = {"push_to_hub": True, "hub_model_id": "org/stock", "hub_strategy": "checkpoint", "hub_always_push": True}
    arguments = TrainingArguments("out", max_steps=2, save_steps=1, use_cpu=True, report_to="none", **pushing)
    encoded = processor.encode_dataset(jev_dataset.load(make_records(8)))["train"]
    trainer = Trainer(predictor.model, arguments, collator, encoded, processing_class=processor, callbacks=[collator])
    trainer.train()
    trainer.push_to_hub()
    names = {name for files in hub.repos["org/stock"].commits.values() for name in files}
    assert "last-checkpoint/model.safetensors" in names and not [name for name in names if "trained_on" in name]
    assert len(read_trained_on("out/checkpoint-2")) == len(read_trained_on("out")) > len(read_trained_on(trained))
    assert flat(answers("org/stock")) == pytest.approx(flat(answers("out")), abs=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_resumes_on_its_own_commit(hub, backbone, streaming):
    jev_dataset.push(EXAMPLE["train"], "org/set")
    began = hub.repos["org/set"].head
    options = {"max_steps": 4, "save_steps": 2, "token_budget": 200, "streaming": streaming}
    processors.train("org/set", backbone, "whole", **options)
    jev_dataset.push(EXAMPLE["test"], "org/set", append=True)
    run = processors.train("org/set", backbone, "resumed", resume_from_checkpoint="whole/checkpoint-2", **options)
    assert run.record["data_commits"] == json.loads(Path("whole/jev_run.json").read_text())["data_commits"] == [began]
    torch.testing.assert_close(
        *(load_file(f"{name}/model.safetensors") for name in ("whole", "resumed")), atol=0, rtol=0
    )


def test_encoded_shards_go_to_the_hub_and_train_from_there(hub, backbone):
    jev_dataset.push(EXAMPLE, "org/set")
    remote = "hf://datasets/org/set/encoded"
    processors.encode("org/set", backbone, remote, num_shards=2, shard_index=1)
    with pytest.raises(ValueError, match="lacks shard 0 of 2"):
        processors.train(remote, backbone, "out", max_steps=1)
    assert processors.encode("org/set", backbone, remote, num_shards=2).token_stats.processed == 72
    assert len(hub.repos["org/set"].sizes) == 3
    processors.encode(EXAMPLE, backbone, "local")
    for data, output in ((remote, "a"), ("local", "b")):
        processors.train(data, backbone, output, max_steps=2)
    torch.testing.assert_close(load_file("a/model.safetensors"), load_file("b/model.safetensors"), atol=0, rtol=0)


def test_the_corpus_guide(hub):
    def parquet(rows):
        rows.to_parquet(content := io.BytesIO())
        return {"data/train-00000-of-00001.parquet": content.getvalue()}

    reviews = datasets.Dataset.from_list([{"text": f" Review number {n} of it", "label": n % 2} for n in range(12)])
    quiz = [{"question": f"What is {n} and one?", "choices": ["none", f"{n} and one"], "answer": 1} for n in range(3)]
    quiz.append({"question": "Which is none?", "choices": ["none", "some"], "answer": 0})
    hub.create("org/reviews", parquet(reviews.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))))
    hub.create("org/quiz", parquet(datasets.Dataset.from_list(quiz)))
    os.mkdir("data")
    write("data/test.jsonl", [noul("Hi! REVIEW NUMBER 3 OF IT")])
    names = {}
    for code in python_in(is_mixing=True):
        exec(code, names)
    assert datasets.load_dataset("org/mixed").num_rows == {"train": 11, "validation": 4}
    assert (
        "| `reviews` | train | `CC-BY-4.0` | 12 | 1 | 0 | 0 | 11 |"
        in hub.repos["org/mixed"].files["README.md"].decode()
    )


def label_with_a_kill(hub, script):
    """Run the guide's executor. One worker is killed, the other does all else, and a second run finishes."""
    Path("label_all.py").write_text(KILLED_ONCE + script)

    def parts():
        return [name for name in getattr(hub.repos.get("org/taught"), "files", ()) if name.endswith(".parquet")]

    with open("executor.log", "w") as log:
        first = subprocess.Popen(
            [sys.executable, "label_all.py"], env=environment(), stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 200
        while len(parts()) < 3:
            assert first.poll() is None and time.monotonic() < deadline, Path("executor.log").read_text()[-5000:]
            time.sleep(0.05)
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
    with pytest.raises(jev_dataset.JevError, match=r"lacks part \d of 4"):
        jev_dataset.load("org/taught")
    python("label_all.py")


STREAM = """
import sys, jev_dataset
from processors import JevCollator, JevProcessor, PackedDecisionModel
from transformers import Trainer, TrainingArguments

name = sys.argv[1]
processor = JevProcessor.from_backbone(name, option_layout="likelihood")
stream = jev_dataset.load("org/corpus", split="train", streaming=True)
settings = {"use_cpu": True, "per_device_train_batch_size": 2, "accelerator_config": {"dispatch_batches": False}}
collator = JevCollator(processor)
Trainer(
    PackedDecisionModel.from_backbone(name, processor),
    TrainingArguments("out", max_steps=2, **settings),
    data_collator=collator,
    callbacks=[collator],
    train_dataset=processor.encode_dataset(stream.reshard().shuffle(seed=0, buffer_size=10_000)),
).train()
"""


@pytest.mark.slow
def test_a_stream_from_the_hub_trains_under_the_stock_trainer_on_two_ranks(hub, language_model):
    jev_dataset.push(EXAMPLE, "org/corpus")
    Path("stream.py").write_text(STREAM)
    ranks = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    python("-m", "torch.distributed.run", *ranks, "stream.py", language_model, GLOO_SOCKET_IFNAME="lo")
    assert Path("out/checkpoint-2/rng_state_1.pth").exists()


def test_the_hub_guide(hub, trained, tmp_path):
    os.mkdir("data")
    for split, records in EXAMPLE.items():
        write(f"data/{split}.jsonl", records)
    more = example_records()["train"]
    write("week2.jsonl", more[24:40])
    write("chats.jsonl", [{key: record[key] for key in ("state", "questions")} for record in more[40:52]])
    publish(hub, "org/teacher", trained)
    encoder, names = save_sentence_encoder(tmp_path)[0], {}
    for code in python_in(is_mixing=False):
        code = code.replace("sentence-transformers/all-MiniLM-L6-v2", encoder).replace("max_steps=2000", "max_steps=2")
        if code.startswith("# label_all.py"):
            label_with_a_kill(hub, code)
        else:
            exec(code, names)
    assert names["sample"].unique("source") == ["synthetic", "chats"] and len(names["sample"]) == 52
    one_run = processors.label("org/teacher", "org/corpus", config="*")
    assert flat(read("org/taught")) == pytest.approx(flat(read(one_run)), abs=1e-5)
    assert sum(map(int, Path("scored").read_text().split())) == 52  # nothing was asked twice
    assert answers("org/student") == answers("student") and len(names["answers"]) == 72
