import signal

import matplotlib
import pytest
import torch
from simulated_cuda import KERNEL_STARTUP, simulated_cuda

matplotlib.use("Agg")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to Ctrl-C
pytest_plugins = ["changes"]


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("CAUSALNB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CAUSALNB_DATA", raising=False)


def pytest_addoption(parser):
    parser.addoption("--simulated-cuda", action="store_true", help="check placement without a GPU")


@pytest.fixture(autouse=True)
def cuda_for_marked_tests(request, tmp_path, monkeypatch):
    marked = request.node.get_closest_marker("gpu")
    if marked and request.config.getoption("--simulated-cuda"):
        (startup := tmp_path / "ipython/profile_default/startup").mkdir(parents=True)
        (startup / "simulate.py").write_text(KERNEL_STARTUP)
        monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
        with simulated_cuda():
            yield
    elif marked and not torch.cuda.is_available():
        pytest.skip("needs CUDA: run `make test-gpu` on a machine that has it")
    else:
        yield
