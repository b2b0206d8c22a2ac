"""The rules for a guest in someone else's process."""

import gc
import inspect
import math
import pickle
import signal
import sys
import threading
import weakref
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from PIL import Image
from scripts import is_blamed, only, watch
from torch import nn
from torch.utils.checkpoint import checkpoint

import detsan
from detsan.sanitizer.recording.snapshot import RandomState, Snapshot
from detsan.sanitizer.runtime.imports import own_imports
from detsan.sanitizer.runtime.patches import Patches
from detsan.sanitizer.runtime.signals import suppress_own
from detsan.sanitizer.session import Session

pytestmark = pytest.mark.usefixtures("_both_modes")


class Features(MutableMapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)

    def __setitem__(self, key, value):
        raise AssertionError("detsan wrote to the user's container")

    __delitem__ = __copy__ = __setitem__


class Attributes(OrderedDict):
    def __init__(self, p3):
        super().__init__(p3=p3)
        self.p3 = p3


@dataclass(slots=True)
class Pyramid:
    levels: list


Levels = namedtuple("Levels", "p3")
CONTAINERS = {
    "mapping": (Features, lambda features: features["p3"]),
    "user dict": (UserDict, lambda features: features["p3"]),
    "dict with attributes": (Attributes, lambda features: features.p3),
    "dataclass": (lambda p3: Pyramid([p3]), lambda features: features.levels[0]),
    "named tuple": (Levels, lambda features: features.p3),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_only_read_and_a_rerun_gets_its_like(name):
    pack, unpack = CONTAINERS[name]

    class Head(nn.Linear):
        def forward(self, features, divisor):
            return super().forward(unpack(features)).sum() / divisor  # blame

    backbone, head = nn.Linear(4, 4), Head(4, 1)

    def step(divisor):
        head(pack(p3=backbone(torch.ones(2, 4))), divisor).backward()

    assert watch(lambda: step(1)) == []
    assert backbone.weight.grad is not None
    finding = only(watch(lambda: step(0)), "non-finite-value")
    assert (is_blamed(finding), finding.certainty) == (True, "proven")


def test_a_deleted_model_and_its_loader_are_freed():
    def train():
        model, loader = nn.Linear(4, 4), torch.utils.data.DataLoader(torch.ones(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        alive = weakref.ref(model.weight), weakref.ref(loader)
        del model, optimizer, loader
        gc.collect()
        assert [reference() for reference in alive] == [None, None]

    assert watch(train) == []


def test_frames_that_are_scaled_outside_the_model_are_not_all_kept():
    def predict():
        model, kept = nn.Conv2d(3, 1, 1, stride=64), []
        for _ in range(40):
            frame = torch.zeros(1, 3, 720, 1280) / 255
            kept.append(weakref.ref(frame.untyped_storage()))
            with torch.no_grad():
                model(frame)
        assert sum(storage() is not None for storage in kept) <= 5

    assert watch(predict) == []


def test_a_snapshot_past_its_cap_holds_large_tensors_only_while_the_script_does():
    first, second = torch.ones(100, 100), torch.ones(100, 100)
    snapshot = Snapshot([first, second], max_bytes=50_000)
    assert snapshot.intact
    del first, second
    assert [tensor.is_meta for tensor in snapshot.tree] == [False, True]
    assert not snapshot.intact


def test_wrappers_pass_every_argument_on():
    class Heads(nn.Linear):
        def forward(self, x, module):
            return module

    class Search(torch.optim.Optimizer):
        def step(self, closure):
            return closure(1, scale=2)

    def run():
        model = Heads(1, 1)
        assert model(torch.ones(1), module="box") == "box"
        assert Search(model.parameters(), {}).step(lambda x, scale: x * scale) == 2

    assert watch(run) == []


def test_a_rerun_changes_no_state_and_fires_no_hook():
    class Model(nn.Linear):
        def forward(self, x):
            self.seen.append(len(x))
            self.count += 1
            self.average.data += torch.rand(1, generator=self.generator)
            return (super().forward(x) * 0).sqrt().sum()

    def train():
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2, 4)).backward()
            for weight in (model.weight, model.bias):
                weight.grad.nan_to_num_(0, 0, 0)
            optimizer.step()

    model, hooked = Model(4, 1), []
    model.seen, model.count, model.generator = [], 0, torch.Generator().manual_seed(0)
    model.average = nn.Parameter(torch.zeros(1), requires_grad=False)
    model.register_forward_hook(lambda *_: hooked.append(None))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert watch(train) == []
    assert (model.seen, model.count, len(hooked)) == ([2, 2], 2, 2)
    drawn = torch.rand(3, generator=torch.Generator().manual_seed(0))
    assert (model.average, torch.rand(1, generator=model.generator)) == (drawn[:2].sum(), drawn[2])


def test_a_cap_inside_a_checkpoint_is_not_recomputed():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def step():
        block = lambda x: model(x).square().mean().clamp(max=50)  # noqa: E731
        checkpoint(block, torch.randn(8, 4), use_reentrant=False).backward()

    assert watch(step) == []
    assert model[1].num_batches_tracked == 2


def test_replacing_the_nan_of_a_batch_that_is_all_ignored_loses_nothing():
    def step():
        scores = nn.Conv2d(3, 4, 1)(torch.ones(2, 3, 5, 5))
        F.cross_entropy(
            scores, torch.full((2, 5, 5), 255), ignore_index=255
        ).nan_to_num().backward()

    assert watch(step) == []


@pytest.mark.parametrize(("updates", "rules"), [(True, ["non-finite-gradient"]), (False, [])])
def test_with_no_optimizer_a_nan_gradient_is_an_error_once_it_is_used(updates, rules):
    class Model(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 0).sqrt().sum()

    def train():
        model = Model(4, 1)
        for _ in range(3):
            model(torch.ones(2, 4)).backward()
            if updates:
                model.weight.data -= model.weight.grad

    assert [finding.rule for finding in watch(train)] == rules


def test_each_optimizer_has_its_own_usual_loss():
    models = nn.Linear(4, 1), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.0) for model in models]

    def train(offsets):
        for model, optimizer, own in zip(models, optimizers, offsets, strict=True):
            for offset in own:
                optimizer.zero_grad()
                (model(torch.ones(4)).sum() + offset).backward()
                optimizer.step()

    assert watch(lambda: train([[1] * 8, [1e6] * 8])) == []
    only(watch(lambda: train([[1] + [1e6] * 8, []])), "loss-diverged", "warning")


def test_threads_train_apart():
    together = threading.Barrier(3)

    def trial(faulty_step):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        together.wait()
        for step in range(60):
            optimizer.zero_grad()
            label = torch.tensor([3 if step == faulty_step else 0])
            F.cross_entropy(model(torch.ones(1, 8)), label).backward()
            optimizer.step()

    def sweep():
        threads = [threading.Thread(target=trial, args=(step,)) for step in (None, 40, None)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    finding = only(watch(sweep, on_error="report"), "label-out-of-range")
    assert (finding.step, finding.count) == (40, 1)


def test_a_compiled_step_gets_no_more_graphs():
    def count_graphs():
        torch._dynamo.reset()
        model, graphs = nn.Linear(4, 3), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        def step(x, labels):
            optimizer.zero_grad()
            F.cross_entropy(model(x)[torch.arange(2)], labels).backward()
            optimizer.step()

        for _ in range(5):
            step(torch.ones(2, 4), torch.tensor([0, 1]))
        counts.append((len(graphs), sum(counters["graph_break"].values())))
        counters.clear()  # or later sessions would say that there is compiled code

    counts, counters = [], torch._dynamo.utils.counters
    counters.clear()
    count_graphs()
    assert watch(count_graphs) == []
    assert counts[1] == counts[0]


def test_a_bad_box_whose_step_the_script_skips_is_reported_once():
    model = yolo_kit.Detector(lambda output, rows: output.mean() * rows[:, 4].log().sum())

    def train():
        for batch in yolo_kit.loader(yolo_kit.Spoiled(3, -0.1)):
            if (loss := model(*batch)).isfinite():
                loss.backward()

    only(watch(train), "non-finite-value", "warning")


def test_trained_weights_can_still_be_swapped():
    def train():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(4)).backward()
        optimizer.step()
        for tensor in (model.weight, model.weight.grad):
            assert weakref.getweakrefs(tensor) == []  # which torch.utils.swap_tensors refuses

    assert watch(train) == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_and_a_list_of_parameters(layout):
    class Model(nn.Linear):
        def parameters(self):
            return [self.weight]

        def forward(self, items):
            return sum(nn.Linear.forward(self, item).sum() for item in items.unbind())

    items = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout)
    assert watch(lambda: Model(4, 1)(items).backward()) == []


def test_loss_terms_that_get_no_backward_pass_do_not_keep_their_model():
    class Model(nn.Linear):
        def forward(self, x):
            return {"loss_a": super().forward(x).sum(), "loss_b": self.bias.sum()}

    def run():
        model = Model(2, 1)
        weight = weakref.ref(model.weight)
        model(torch.ones(2))
        del model
        gc.collect()
        assert weight() is None

    assert watch(run) == []


def test_patched_functions_keep_their_arguments_for_config_registries():
    def specs():
        functions = torch.utils.data.DataLoader.__init__, torch.load, nn.Module.load_state_dict
        return list(map(inspect.getfullargspec, functions))

    plain = specs()
    with Patches() as patches:
        patches.wrap(torch.utils.data.DataLoader, "__init__", lambda _: lambda *a, **k: None)
        assert specs() == plain
    seen = []
    assert watch(lambda: seen.extend(specs())) == []
    assert seen == plain


def test_a_deleted_dataset_is_freed_and_its_samples_keep_their_names():
    def train():
        dataset = yolo_kit.Spoiled(1, 1.0, index=2, length=4)
        alive, model = weakref.ref(dataset), yolo_kit.Detector(lambda output, rows: output.mean())
        for batch in yolo_kit.loader(dataset):
            with torch.no_grad():
                model(*batch)
        del dataset
        assert alive() is None
        model.loss = lambda output, rows: yolo_kit.at_objects(output, rows).mean()
        model(*batch)

    (sample,) = only(watch(train), "box-center-on-edge").samples
    assert (sample.dataset, sample.index) == ("Spoiled", 2)


def test_a_rerun_draws_the_same_numbers_on_an_apple_gpu(monkeypatch):
    generator = torch.Generator()  # a stand-in
    for name in ("is_built", "is_available"):
        monkeypatch.setattr(torch.backends.mps, name, lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    state, first = RandomState.now(), torch.rand(4, generator=generator)
    state.restore()
    assert torch.rand(4, generator=generator).equal(first)


def test_a_busy_thread_does_not_make_the_scripts_frames_outlive_their_calls():
    def train():
        local, model = torch.ones(1), torch.nn.Linear(1, 1)
        for _ in range(20):
            model(torch.ones(1)).sum().backward()
        return weakref.ref(local)

    lock, alive = threading.Lock(), []
    with lock:
        threading.Thread(target=lambda: lock.acquire()).start()  # not in a module known to wait
        gc.disable()
        try:
            watch(lambda: alive.append(train()() is not None))
        finally:
            gc.enable()
    assert alive == [False]


def _ring(number, frame):
    del number, frame
    raise TimeoutError


def _ring_once(*arguments):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("handler", [_ring, partial(_ring), _ring_once])
def test_what_a_signal_handler_raises_inside_our_code_reaches_the_script(handler):
    class Interrupted(detsan.Check):
        def before_backward(self, backward):
            with suppress_own(OSError):
                open("no such file").close()
            with suppress_own(OSError):
                signal.raise_signal(signal.SIGINT)

    def train():
        Session.active.engine.add([Interrupted])
        with pytest.raises(TimeoutError):
            nn.Linear(1, 1)(torch.ones(1)).backward()

    usual = signal.signal(signal.SIGINT, handler)
    try:
        assert watch(train) == []
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_file_named_like_a_standard_module_stays_the_scripts(is_imported, tmp_path, monkeypatch):
    (tmp_path / "statistics.py").write_text("IS_THE_SCRIPTS = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "statistics")
    own = import_module("statistics") if is_imported else None
    with own_imports():
        assert import_module("statistics").median([1, 2, 3]) == 2
    assert sys.modules.get("statistics") is own
    assert import_module("statistics").IS_THE_SCRIPTS


def test_readers_that_the_script_took_before_we_patched_them_can_be_pickled():
    reader, native, source = Image.open, math.sqrt, inspect.getsource(Image.open)

    def load():
        list(torch.utils.data.DataLoader([1]))
        assert pickle.loads(pickle.dumps(reader)) is reader
        assert inspect.getsource(reader) == source

    assert watch(load) == []
    assert reader.__code__.co_name == "open"
    with Patches() as patches:  # as for OpenCV's reader
        patches.wrap_public(math, "sqrt", lambda original: lambda x: original(x))
        pickled = pickle.dumps([native, math.sqrt, math.exp])
    assert pickle.loads(pickled) == [native, native, math.exp]


def test_a_sequential_that_is_compiled_in_place_is_one_graph_and_is_still_watched():
    def train():
        model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        model(torch.ones(2, 4)).sum().backward()
        assert Session.active.engine.state.calls.latest.module() is model
        torch._dynamo.utils.counters.clear()  # or later sessions would note compiled code

    model, graphs = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)), []
    assert watch(train) == []
    assert len(graphs) == 1


def test_a_snapshot_does_not_delay_the_finalizer_of_a_part_of_its_batch():
    class Lease:
        def __del__(self):
            given_back.append(None)

    given_back, batch = [], (torch.ones(1), Lease())
    snapshot = Snapshot(batch)
    assert snapshot.is_whole
    del batch
    assert (len(given_back), snapshot.is_whole) == (1, False)
