import atexit
import gc
import os
import shutil
import tempfile

from .support.hub import LoopbackHub

_hub = LoopbackHub()  # the libraries read the endpoint at import, so no test can reach the real Hub
_cache = tempfile.mkdtemp(prefix="jev-tests-")
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
os.environ.update(
    HF_DATASETS_CACHE=_cache,
    HF_MODULES_CACHE=f"{_cache}/modules",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_ENDPOINT=_hub.url,
    HF_HUB_CACHE=f"{_cache}/hub",
    HF_HUB_DISABLE_XET="1",
    HF_TOKEN="loopback",
    CUDA_VISIBLE_DEVICES=os.environ.get("JEV_TEST_GPU", ""),
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)

import json  # noqa: E402

import pytest  # noqa: E402
from filelock import FileLock  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from processors.cli.main import main  # noqa: E402

settings.register_profile(
    "quick", deadline=None, derandomize=True, database=None, max_examples=80, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.set_threshold(50_000)
    gc.freeze()  # each run collects garbage several times, which would go through all that torch and transformers hold


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # or it would go through whatever the earlier tests have imported and cached


class Result:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, and checks its exit status unless that is None."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, status=0):
        capsys.readouterr()
        result = Result(main([str(word) for word in argv]), *capsys.readouterr())
        assert status in (None, result.status), result.err
        return result

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub on loopback, which this process and those that it starts can reach. The test runs in `tmp_path`."""
    import datasets
    import huggingface_hub

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    _hub.start_empty()
    return _hub


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny random Llama and its tokenizer."""
    from .support.zoo import save_backbone

    return save_backbone("llama", tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with the example's three splits."""
    from jev_dataset.example import example_records

    from .support.records import write

    folder = tmp_path_factory.mktemp("data")
    for split, records in example_records().items():
        write(folder / f"{split}.jsonl", records)
    return folder


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a model's folder once for all of xdist's workers, and gives each its own copy."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                build(root / "built" / name)
                (root / f"{name}.done").touch()
        return shutil.copytree(root / "built" / name, tmp_path_factory.mktemp(name) / name)

    return folder


@pytest.fixture(scope="session")
def trained(once, tmp_path_factory, data):
    """The folder of a small model that has learned the example."""
    from .support.zoo import make_tokenizer

    def build(folder):
        make_tokenizer().save_pretrained(words := tmp_path_factory.mktemp("words"))
        flags = ["--backbone", "tiny", "--tokenizer", str(words), "--num-train-epochs", "3", "--save-strategy", "no"]
        assert main(["train", str(data), "--output-dir", str(folder), *flags]) == 0

    return once("trained", build)


@pytest.fixture(scope="session")
def router(once, tmp_path_factory, backbone):
    """The folder of a bi-encoder with thresholds, from a table."""
    from processors import train

    from .support.tickets import QUICK, tickets

    def build(folder):
        tickets(300).to_csv(table := tmp_path_factory.mktemp("router") / "tickets.csv", index=False)
        train(table, backbone, folder, max_state=512, **QUICK)

    return once("model", build)


@pytest.fixture(scope="session")
def exported(once, router):
    """The folder of the router as ONNX."""
    from processors import export

    pytest.importorskip("onnxruntime")
    return once("exported", lambda folder: export(router, folder))


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """The folder of a tiny random chat model."""
    from .support.zoo import save_language_model

    return save_language_model("llama", tmp_path_factory.mktemp("language-model"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """The folder of a tiny random NLI model."""
    from .support.classifiers import save_classifier

    return save_classifier("bert", tmp_path_factory.mktemp("classifier"))
