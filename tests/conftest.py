import matplotlib
import pytest
import torch

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("CAUSALNB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CAUSALNB_DATA", raising=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA: run `make test-gpu` on a machine that has it")
