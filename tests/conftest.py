import gc
import os
import signal
import subprocess
import sys

import fakecuda
import pytest

# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# There are more workers than cores, and idle threads of torch and NumPy would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_WHY_NO_DEVICE = pytest.StashKey[str]()


def pytest_addoption(pluginmanager):
    """Simulate a device, but only for `-m gpu`: the other tests must see the machine as it is.

    No later hook runs before the conftest files of the subfolders, which import torch.
    """
    config = pluginmanager.get_plugin("pytestconfig")
    config.stash[_WHY_NO_DEVICE] = "needs a CUDA device, which `pytest -m gpu` simulates"
    wanted = config.known_args_namespace.markexpr.partition(" and ")[0]
    if fakecuda.is_active() or wanted not in ("gpu", "simulated"):
        return
    if wanted == "simulated" or not _has_real_gpu():
        try:
            fakecuda.start()
        except fakecuda.UnavailableError as reason:
            config.stash[_WHY_NO_DEVICE] = f"a CUDA device cannot be simulated here: {reason}"


def _has_real_gpu():
    """Ask another process, since the simulation cannot start once torch is imported."""
    probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_report_header():
    return ["CUDA device: simulated, not a GPU"] if fakecuda.is_active() else []


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.gpu)


def pytest_collection_finish():
    """Keep the objects of the imported libraries out of every later garbage collection."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not fakecuda.is_active():
        import torch

        if not torch.cuda.is_available():
            pytest.skip(item.config.stash[_WHY_NO_DEVICE])
        if item.get_closest_marker("simulated"):
            pytest.skip("needs the simulated device: run `pytest -m simulated`")


@pytest.fixture(autouse=True, scope="session")
def _keep_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
