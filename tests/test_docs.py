"""Runs each page's code in order, in one folder, with a tiny backbone and two training steps."""

import functools
import re
import shlex
from pathlib import Path

import pytest

import processors
from jev_dataset.example import example_records

from .support.records import ROOT, read, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml|json)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PRETRAINED = re.compile(r"sentence-transformers/all-MiniLM-L6-v2|HuggingFaceTB/SmolLM2-135M|openai-community/gpt2")


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, cli, backbone, monkeypatch):
    monkeypatch.setattr(processors, "train", functools.partial(processors.train, max_steps=2), raising=False)
    Path("data").mkdir()
    for split, records in example_records().items():
        write(f"data/{split}.jsonl", records[:24])
    names = {}
    for language, code in BLOCK.findall(PRETRAINED.sub(backbone, page.read_text())):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "yaml":
            Path("questions.yaml").write_text(code)
        elif language == "json":
            Path("record.json").write_text(code)
            assert len(read("record.json")) == 1
        for line in code.splitlines() * (language == "sh"):
            command, _, saved = line.partition(" > ")
            program, *argv = shlex.split(command)
            assert program == "jev-dataset"
            printed = cli(*argv, *["--max-steps", 2] * (argv[0] == "train")).out
            if saved:
                Path(saved).write_text(printed)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
