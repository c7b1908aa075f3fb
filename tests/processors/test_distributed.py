"""Two CPU ranks on loopback."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from processors import PackedDecisionModel, methods

from ..support import custom
from ..support.processes import free_port, python
from ..support.records import flat, make_records, noul, write
from ..support.sentences import save_encoder
from ..support.zoo import save_backbone

# Rows hold different numbers of questions, and some batches of a stream have no labelled one.
LABELLED = make_records(10)
TRAIN = LABELLED + [noul(n, label=None) for n in range(14)]
VALIDATION = make_records(7, seed=1)
SGD = [
    "--optim",
    "sgd",
    "--learning-rate",
    "0.1",
    "--head-learning-rate",
    "0.1",
    "--max-grad-norm",
    "0",
    "--warmup-steps",
    "0",
]
BY_RECORD = [
    "--no-packing",
    "--per-device-train-batch-size",
    "1",
    "--num-train-epochs",
    "1",
    "--save-strategy",
    "no",
    *SGD,
]
EVALUATED = ["--eval-strategy", "epoch", "--per-device-eval-batch-size", "2", "--save-strategy", "epoch"]
RESUMABLE = [
    "--token-budget",
    "100",
    "--max-steps",
    "9",
    "--save-steps",
    "3",
    "--dropout",
    "0.1",
    "--learning-rate",
    "0.01",
]


def launch(folder, calls, launcher=None, **options):
    port = free_port()
    launcher = launcher or [
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    calls = json.dumps([[str(word) for word in call] for call in calls])
    return python(
        "-m", *launcher, "-m", "tests.support.ranks", cwd=folder, CALLS=calls, GLOO_SOCKET_IFNAME="lo", **options
    )


def weights(folder):
    return torch.cat(
        [tensor.flatten().float() for _, tensor in sorted(load_file(f"{folder}/model.safetensors").items())]
    )


def evaluation(folder):
    state = json.loads(next(Path(folder).glob("checkpoint-*/trainer_state.json")).read_text())
    return next(entry for entry in state["log_history"] if "eval_nll" in entry)


@pytest.fixture
def train(tmp_path, backbone):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data" / "train-0.jsonl", TRAIN[:3])
    write(tmp_path / "data" / "train-1.jsonl", TRAIN[3:])
    write(tmp_path / "data" / "validation.jsonl", VALIDATION)
    return ["train", "data", "--backbone", backbone]


def bi_encoder(folder, name):
    """Some of the records' options repeat, and some do not."""
    backbone, rate = save_backbone(name, folder / name), ["--learning-rate", 0.01, "--head-learning-rate", 0.01]
    data = write(folder / "apart.jsonl", TRAIN + TRAIN[:4])
    return ["train", data, "--backbone", backbone, "--option-layout", "bi-encoder", *BY_RECORD, *rate]


def assert_like_one_process(cli, train, folder):
    cli(*train, "-o", "one", *BY_RECORD, *EVALUATED, "--gradient-accumulation-steps", 2)
    cli(*train, "-o", "start", *BY_RECORD, "--max-steps", 1, "--learning-rate", 1e-12, "--head-learning-rate", 1e-12)
    assert (weights("one") - weights("start")).abs().max() > 1e-2
    torch.testing.assert_close(weights(folder), weights("one"), atol=1e-4, rtol=0)
    assert evaluation(folder)["eval_questions"] == sum(len(record["questions"]) for record in VALIDATION)
    assert evaluation(folder)["eval_nll"] == pytest.approx(evaluation("one")["eval_nll"], abs=1e-4)


@pytest.mark.slow
def test_ddp_under_torchrun_and_accelerate(cli, tmp_path, train):
    stream = [*train, *RESUMABLE, "--streaming"]
    apart = bi_encoder(tmp_path, "bert")
    long = write(tmp_path / "long.jsonl", make_records(6, state_words=(20, 40)))
    hybrid = ["train", long, "--backbone", save_backbone("qwen3_5_text", tmp_path / "hybrid"), *BY_RECORD]
    hybrid += ["--learning-rate", 0.01, "--head-learning-rate", 0.01]  # longer steps blow rounding errors up
    first = [
        [*hybrid, "-o", "shared", "--gradient-checkpointing"],
        [*apart, "-o", "apart"],
        [*train, "-o", "ddp", *BY_RECORD, *EVALUATED],
        [*train, "-o", "whole", *RESUMABLE],
        [*stream, "-o", "stream"],
        [*train, "-o", "killed", *RESUMABLE],
    ]
    launch(tmp_path, first, DIE_AT=4, status=1)
    assert not Path("killed/config.json").exists()
    encoded = [int(line.split()[1]) for line in Path("encoded.log").read_text().splitlines() if line.startswith("ddp")]
    assert sum(encoded) == len(LABELLED) + len(VALIDATION)

    again = [
        [*train, "-o", "killed", *RESUMABLE, "--resume-from-checkpoint", "last"],
        [*stream, "-o", "stream-resumed", "--resume-from-checkpoint", "stream/checkpoint-6"],
    ]
    ranks = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    launch(tmp_path, again, ["accelerate.commands.launch", *ranks])
    assert torch.equal(weights("killed"), weights("whole"))
    assert torch.equal(weights("stream-resumed"), weights("stream"))
    assert_like_one_process(cli, train, "ddp")
    cli(*hybrid, "-o", "shared-alone", "--gradient-accumulation-steps", 2)
    torch.testing.assert_close(weights("shared"), weights("shared-alone"), atol=1e-5, rtol=0)
    cli(*apart, "-o", "apart-alone", "--gradient-accumulation-steps", 2)
    torch.testing.assert_close(weights("apart"), weights("apart-alone"), atol=1e-4, rtol=0)


def every_method(folder, language_model, classifier):
    """A short run in each layout, in which the ranks get texts of unlike lengths. BERT shards its embeddings apart."""
    encoder = save_encoder("bert", folder / "encoder", max_position_embeddings=400)
    data = write(folder / "unlike.jsonl", [{**TRAIN[0], "state": "a " * words} for words in (300, 10, 11, 12)])
    backbones = {
        AutoModel: encoder,
        AutoModelForCausalLM: language_model,
        AutoModelForSequenceClassification: classifier,
    }
    calls = {}
    for layout in methods.layout_names():
        backbone = backbones[methods.method_of(layout).readout_class().auto_class]
        calls[layout] = ["train", data, "--backbone", backbone, "--option-layout", layout, *BY_RECORD]
        calls[layout] += ["--learning-rate", 0.01, "--head-learning-rate", 0.01]
    return calls


def test_every_method_and_a_loss_of_ones_own_under_ddp_and_fsdp2(cli, tmp_path, language_model, classifier):
    fsdp = ["--fsdp", "--fsdp-config", '{"version": 2}']
    by_layout = every_method(tmp_path, language_model, classifier)
    lora = ["--backbone", save_backbone("mpnet", tmp_path / "mpnet"), "--lora-rank", 2]
    calls = [["custom", "-o", "custom"], *([*call, "-o", f"{layout}-ddp"] for layout, call in by_layout.items())]
    calls += [[*call, *fsdp, "-o", f"{layout}-fsdp"] for layout, call in by_layout.items()]
    calls += [[*by_layout["bi-encoder"], *fsdp, *lora, "--per-device-train-batch-size", 2, "-o", "lora"]]
    launch(tmp_path, calls)
    assert Path("lora/jev_run.json").exists()
    custom.run("custom-alone", 4, 1)
    assert flat(custom.result("custom")) == pytest.approx(flat(custom.result("custom-alone")), abs=1e-4)
    for layout, call in by_layout.items():
        cli(*call, "-o", f"{layout}-alone", "--gradient-accumulation-steps", 2)
        ddp, sharded, alone = (
            PackedDecisionModel.from_pretrained(f"{layout}-{way}").state_dict() for way in ("ddp", "fsdp", "alone")
        )
        torch.testing.assert_close([ddp, sharded], [alone, alone], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fsdp2(cli, tmp_path, train):
    sharded = [*train, "--fsdp", "--fsdp-config", '{"version": 2}']
    recurrent = ["--backbone", save_backbone("lfm2", tmp_path / "lfm2"), "--max-steps", 4]
    apart = bi_encoder(tmp_path, "mpnet")
    calls = [
        [*apart, "--fsdp", "--fsdp-config", '{"version": 2}', "-o", "apart"],
        [*sharded, "-o", "fsdp", *BY_RECORD, *EVALUATED],
        [*sharded, "-o", "stream", *RESUMABLE, "--streaming"],
        [*sharded, "-o", "resumed", *RESUMABLE, "--streaming", "--resume-from-checkpoint", "stream/checkpoint-6"],
        [*sharded, "-o", "rows", *BY_RECORD, *recurrent],
        [*sharded, "-o", "mixed", *BY_RECORD, "--max-steps", 2, "--bf16"],
    ]
    launch(tmp_path, calls)
    assert weights("mixed").dtype == torch.float32
    cli(*train, "-o", "rows-alone", *BY_RECORD, *recurrent, "--gradient-accumulation-steps", 2)
    torch.testing.assert_close(weights("rows"), weights("rows-alone"), atol=1e-4, rtol=0)
    assert list(Path("fsdp").glob("checkpoint-*/*fsdp*")), "the run was not sharded"
    assert torch.equal(weights("resumed"), weights("stream"))
    assert_like_one_process(cli, train, "fsdp")
    cli(*apart, "-o", "apart-alone", "--gradient-accumulation-steps", 2)
    torch.testing.assert_close(weights("apart"), weights("apart-alone"), atol=1e-4, rtol=0)
