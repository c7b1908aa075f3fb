from .support.hub import loopback_hub
from .support.processes import python


def test_data_and_models_go_through_a_loopback_hub(tmp_path, trained):
    with loopback_hub() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_XET": 1, "HF_TOKEN": "loopback"}
        done = python("-m", "tests.support.hub_client", trained, cwd=tmp_path, HF_HOME=tmp_path / "home", **settings)
    assert "all checked" in done.stdout
