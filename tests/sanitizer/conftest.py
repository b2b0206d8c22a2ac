import pytest
import torch


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "deferred"])
def _both_modes(request, monkeypatch):
    monkeypatch.setenv("DETSAN_CHECKS", request.param)
