"""Downloads, from a stand-in for the hub that serves a folder. No test here uses the network."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from support.helpers import RANK, on_rank_0
from support.launching import succeeds

from shardwise import models

COMMIT = "c0ffee" + "0" * 34


class Hub:
    """Fills a cache as the library does, so that the library's own look-ups find the files."""

    def __init__(self, folder):
        self.served, self.repository = folder / "served", folder / "cache" / "models--org--tiny"
        self.requests, self.is_online, self.is_mirror = [], True, False

    def download(self, repository, name, revision):
        self.requests.append(name)
        assert revision in (None, COMMIT)
        if not self.is_online:
            raise errors.LocalEntryNotFoundError("no connection")
        if not (self.served / name).exists():
            cause = OSError()
            cause.response = SimpleNamespace(status_code=404)
            raise (errors.LocalEntryNotFoundError if self.is_mirror else errors.EntryNotFoundError)(name) from cause
        for part in ("refs", f"snapshots/{COMMIT}"):
            (self.repository / part).mkdir(parents=True, exist_ok=True)
        (self.repository / "refs" / "main").write_text(COMMIT)
        return shutil.copy(self.served / name, self.repository / "snapshots" / COMMIT)


@pytest.fixture
def hub(tiny, shared_folder, monkeypatch):
    hub = Hub(shared_folder)
    tiny().save_pretrained(hub.served, max_shard_bytes=100_000)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.repository.parent))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    return hub


@pytest.mark.ranks
@pytest.mark.parametrize("is_mirror", [False, True])
def test_one_rank_downloads_and_then_the_cache_is_enough(hub, is_mirror):
    hub.is_mirror = is_mirror
    on_rank_0(lambda: (hub.served / "tokenizer.json").write_text("{}"))
    assert {path.name for path in models.fetch("org/tiny", weights=False).iterdir()} == {
        "config.json",
        "tokenizer.json",
    }
    on_rank_0(lambda: None)  # until all have looked
    model = models.from_pretrained("org/tiny")
    assert {path.name for path in model.folder.iterdir()} == {path.name for path in hub.served.iterdir()}
    assert model.source == "org/tiny" and bool(hub.requests) == (RANK == 0)
    hub.requests.clear()
    assert models.from_pretrained("org/tiny").folder == model.folder and not hub.requests


def test_an_adapter_names_the_revision_of_its_base(hub, tmp_path):
    for revision in (None, COMMIT):
        models.save_lora(models.add_lora(models.from_pretrained("org/tiny", revision=revision)), tmp_path)
        assert json.loads((tmp_path / "adapter_config.json").read_text())["revision"] == COMMIT
    hub.is_online = False
    assert models.from_pretrained("org/tiny", revision=COMMIT).revision == COMMIT


@pytest.mark.slow
def test_a_download_may_take_longer_than_the_guard_waits():
    script = """
import time
from shardwise.models import _hub
_hub._Repository.small_files = lambda self: time.sleep(12) or "folder"
_hub.fetch("org/tiny", weights=False)
"""
    assert not succeeds("-c", script, ranks=2, env={"SHARDWISE_TIMEOUT": "9"}).stderr


def test_a_cached_model_without_a_tokenizer_opens_offline(hub):
    folder = models.from_pretrained("org/tiny").folder
    hub.is_online = False
    assert models.from_pretrained("org/tiny").folder == folder


@pytest.mark.ranks
def test_a_failed_download_is_an_error_on_every_rank(hub):
    hub.is_online = False
    with pytest.raises(OSError, match=r"config\.json is not in the cache.*no connection"):
        models.from_pretrained("org/tiny")
    hub.is_online = True
    lost = Path(on_rank_0(lambda: str(max(hub.served.glob("*.safetensors")))))
    on_rank_0(lost.unlink)
    with pytest.raises(FileNotFoundError, match=f"has no {lost.name}"):
        models.from_pretrained("org/tiny")


def test_no_weights_are_downloaded_for_a_config_that_is_refused(hub):
    on_rank_0(lambda: (hub.served / "config.json").write_text('{"model_type": "bert"}'))
    with pytest.raises(ValueError, match="model_type='bert'"):
        models.from_pretrained("org/tiny")
    assert not [name for name in hub.requests if "safetensors" in name]
