"""Runs each page's code in order, in one folder, with tiny backbones and two training steps."""

import dataclasses
import functools
import re
import shlex
import textwrap
from pathlib import Path

import pandas as pd
import pytest
from transformers import TrainingArguments

import processors
from jev_dataset.example import example_records
from processors.cli.main import COMMANDS, _parser, main

from .support import interface
from .support.records import ROOT, read, write
from .support.sentences import save_sentence_encoder
from .support.tickets import tickets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FEW = {split: records[:36] for split, records in example_records().items()}
ON_THE_HUB = "corpora.md"  # `test_hub.py` runs its Python
BLOCK = re.compile(r"^ *```(python|sh|bash|yaml|json)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
ENCODER, LANGUAGE_MODEL = (
    "sentence-transformers/all-MiniLM-L6-v2",
    r"HuggingFaceTB/SmolLM2-135M[-\w]*|openai-community/gpt2",
)
CLASSIFIER = r"MoritzLaurer/deberta-v3-base-zeroshot-v2\.0|cross-encoder/ms-marco-MiniLM-L6-v2"
# A line that needs a download, a server, several devices or the benchmarks' data; or a comment.
NEEDS_MORE = re.compile(r"^(pip|curl|torchrun|accelerate|python -m benchmarks|#)|^jev-dataset serve|\bkev\b|http://")
OTHER_PROGRAMS = [
    *("--nproc-per-node", "--nnodes", "--node-rank", "--master-addr"),
    *("--outtype", "--outfile", "--hypothesis-profile", "--help"),
]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("docs"))[0]


def write_the_readers_files():
    Path("data").mkdir()
    for split, records in FEW.items():
        write(f"data/{split}.jsonl", records)
    table = tickets(480, 100).rename(columns={"text": "message"}).replace({"f1": "shipping", "account": "billing"})
    for number, name in enumerate(["tickets", "week1", "week2", "week3"]):
        table[120 * number : 120 * number + 120].to_csv(f"{name}.csv", index=False)
    table[:40].to_csv("sample.csv", index=False)
    table[40:64][["id", "message"]].to_csv("texts.csv", index=False)
    table[-3:][["id", "message"]].to_csv("new.csv", index=False)
    table[:20].assign(message=lambda rows: "QZX ### " + rows["id"])[["id", "message"]].to_csv(
        "off-topic.csv", index=False
    )
    table[:5].assign(message=lambda rows: "Send it back " + rows["id"], team="returns").to_csv(
        "corrections.csv", index=False
    )


def fill_in_labels():
    rows = pd.read_csv("next.csv")
    rows.assign(label=rows["suggestion"]).to_csv("next.csv", index=False)


def run_line(cli, line):
    if "--labels next.csv" in line:
        fill_in_labels()
    command, _, saved = line.partition(" > ")
    command, may_fail, _ = command.partition(" || ")
    program, *argv = shlex.split(command)
    assert program == "jev-dataset"
    takes_steps = argv[0] == "train" and not {"--freeze-backbone", "corrections.csv"} & set(argv)
    result = cli(*argv, *["--max-steps", 2] * takes_steps, status=None if may_fail else 0)
    assert not (may_fail and "error" in result.err)
    if saved:
        Path(saved).write_text(result.out)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, cli, hub, encoder, language_model, classifier, monkeypatch):
    if "jev-dataset export" in page.read_text():
        pytest.importorskip("onnxruntime")
    monkeypatch.setattr(processors, "train", functools.partial(processors.train, max_steps=2), raising=False)
    monkeypatch.setattr("jev_dataset.example.example_records", lambda: FEW)
    write_the_readers_files()
    names, text = {}, re.sub(LANGUAGE_MODEL, str(language_model), page.read_text().replace(ENCODER, encoder))
    for language, code in BLOCK.findall(re.sub(CLASSIFIER, classifier, text)):
        code = textwrap.dedent(code)
        if language == "python":
            exec(compile(code * (page.name != ON_THE_HUB), str(page), "exec"), names)
        elif language == "yaml":
            Path("corpus.yaml" if code.startswith("# corpus.yaml") else "questions.yaml").write_text(code)
        elif language == "json":
            Path("record.json").write_text(code)
            assert len(read("record.json")) == 1
        else:
            for line in code.replace(" && ", "\n").splitlines():
                if not NEEDS_MORE.search(line):
                    run_line(cli, line)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"


def test_the_source_cites_pages_that_exist():
    sources = (path for package in ("jev_dataset", "processors") for path in (ROOT / package).rglob("*.py"))
    cited = {name for path in sources for name in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert cited and cited <= {page.name for page in PAGES}


def test_the_docs_name_only_flags_that_exist():
    known = {flag for flags in interface.flags().values() for flag in flags} | set(OTHER_PROGRAMS)
    known |= {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(TrainingArguments)}
    for page in set(PAGES) - {ROOT / "docs" / "results.md"}:
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", page.read_text())) <= known, page.name


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    (example,) = re.findall(r"^  jev-dataset (.*)", capsys.readouterr().out, re.MULTILINE)
    assert _parser().parse_args(shlex.split(example)).command == command
