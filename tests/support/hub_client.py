"""Points huggingface_hub at a stand-in on this machine."""

from huggingface_hub import constants, file_download, hf_hub_url

from zimage.checkpoint import downloads


def use_stand_in(monkeypatch, address, cache):
    """The library reads its environment variables on import, so its constants are set instead."""
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Before version 1, this module has its own copy of the constant.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    assert hf_hub_url("some/model", "file").startswith(address), "the test would reach the real hub"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr(downloads, "RETRY_SECONDS", (0, 0))
