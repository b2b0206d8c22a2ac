"""A healthy training loop does exactly the same with and without the sanitizer.

DETSAN_TEST_LOOPS=1000 runs that many loops, and DETSAN_TEST_SEED chooses the first seed.
"""

import gc
import io
import os
import random
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from healthy_loops import FEATURES, choose_features, live_objects, train

import detsan

_LOOPS = 30
_FIRST = int(os.environ.get("DETSAN_TEST_SEED", "0"))
_SEEDS = range(_FIRST, _FIRST + int(os.environ.get("DETSAN_TEST_LOOPS", _LOOPS)))


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    train(choose_features(0), [])  # torch imports much on first use
    gc.collect()
    gc.freeze()


def observe(features, seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    tracked = []
    with redirect_stdout(io.StringIO()) as stdout:
        weights = train(features, tracked)
    _, keys, *position = np.random.get_state()
    return {
        "weights": weights,
        "stdout": stdout.getvalue(),
        "torch's random state": torch.get_rng_state().numpy().tobytes(),
        "NumPy's random state": (keys.tobytes(), position),
        "Python's random state": random.getstate(),
        "live objects": live_objects(tracked),
    }


@pytest.mark.filterwarnings("ignore:A saved_tensors_hooks context")
@pytest.mark.parametrize("seed", _SEEDS)
def test_a_healthy_loop_is_unchanged(seed):
    features = choose_features(seed)
    print({name: value for name, value in features.items() if value != FEATURES[name][0]})
    plain = observe(features, seed)
    for mode in ("eager", "deferred"):
        with detsan.sanitize(checks=mode, bundles=False) as report:
            watched = observe(features, seed)
        for name, expected in plain.items():
            assert watched[name] == expected, f"{mode} checks changed the {name}"
        # A NaN loss is worth a warning, even if the script handles it.
        allowed = {"non-finite-value"} if features["nan_step"] else set()
        assert not report.errors, mode
        assert {f.rule for f in report.findings if f.severity == "warning"} <= allowed, mode
        assert not [f.evidence for f in report.findings if f.rule == "check-failed"], mode


def test_the_default_seeds_use_every_feature():
    used = {pair for seed in range(_LOOPS) for pair in choose_features(seed).items()}
    assert used == {(name, value) for name, values in FEATURES.items() for value in values}
