"""On a CUDA device, the script's memory, streams, graphs and debug modes stay its own."""

import gc
import threading
import warnings
from contextlib import contextmanager
from itertools import islice

import kit
import pytest
import torch
import yolo_kit
from gpu_kit import moved, on_gpu
from scripts import indices, only, watch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from detsan.sanitizer import internals
from detsan.sanitizer.engine.check import Check
from detsan.sanitizer.runtime.patches import Patches
from detsan.sanitizer.session import Session

pytestmark = pytest.mark.gpu


def detector():
    return yolo_kit.Detector(lambda output, rows: yolo_kit.at_objects(output, rows).mean()).cuda()


# Waits


@contextmanager
def waits_forbidden(mode):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def train_without_waits(dataset, mode):
    model, batches = detector(), list(on_gpu(yolo_kit.loader(dataset)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with waits_forbidden(mode):
        for batch in batches:
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
        with pytest.raises((RuntimeError, UserWarning), match="synchronizing"):
            batches[0][0].sum().item()  # the script's own wait is still refused


@pytest.mark.parametrize("checks", ["auto", "eager"])
@pytest.mark.parametrize("mode", ["warn", "error"])
def test_our_waits_are_not_counted_as_the_scripts(mode, checks):
    assert watch(lambda: train_without_waits(yolo_kit.GridBlocks(8), mode), checks=checks) == []


def test_a_fault_is_found_where_waits_are_forbidden():
    findings = watch(lambda: train_without_waits(yolo_kit.Spoiled(1, 1.0), "error"))
    assert only(findings, "box-center-on-edge").severity == "error"


# Memory


def images():
    return torch.ones(16, 3, 256, 256, device="cuda")


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for (batch,) in batches:
        optimizer.zero_grad()
        model(batch / 255).mean().backward()
        optimizer.step()


@torch.no_grad()
def predict(model, batches):
    for (batch,) in batches:
        model(batch)


def probe(model, batches):
    for (batch,) in batches:
        model(batch).mean().backward()


SOURCES = {
    "loader": lambda: DataLoader(TensorDataset(images()), 4),
    "list": lambda: DataLoader([(image,) for image in images()], 4),
    "break": lambda: islice(DataLoader(TensorDataset(images()), 4), 2),
    "none": lambda: [(images(),)],
}


@pytest.mark.parametrize("keeps_model", [False, True])
@pytest.mark.parametrize(
    ("loop", "source"),
    [*((fit, name) for name in SOURCES), (predict, "loader"), (predict, "none"), (probe, "loader")],
)
def test_memory_is_free_once_the_script_has_dropped_its_data(loop, source, keeps_model):
    def trial():
        model = nn.Conv2d(3, 4, 1, stride=32).cuda()
        loop(model, SOURCES[source]())
        return model if keeps_model else None

    def measure():
        before, _model = torch.cuda.memory_allocated(), trial()
        assert torch.cuda.memory_allocated() - before < 2**20

    trial()  # cuBLAS keeps a workspace
    gc.collect()
    assert watch(measure) == []


def test_a_detectors_batches_are_freed_with_it():
    def trial():
        loader = DataLoader(kit.Blocks(4), 2, collate_fn=lambda s: moved(kit.collate(s)))
        kit.fit(kit.mask_rcnn().cuda(), loader)

    def measure():
        before = torch.cuda.memory_allocated()
        trial()
        gc.collect()
        assert torch.cuda.memory_allocated() - before < 2**15

    trial()
    gc.collect()
    assert watch(measure) == []


# Streams


def prefetched(loader, side):
    """Fetch each batch on a side stream, while the main one is far behind."""
    batches, main = iter(loader), torch.cuda.current_stream()
    while True:
        with torch.cuda.stream(side):
            batch = next(on_gpu(batches), None)
        if batch is None:
            return
        main.wait_stream(side)
        for tensor in batch:
            tensor.record_stream(main)
        torch.cuda._sleep(20_000_000)
        yield batch


@pytest.mark.parametrize(
    ("dataset", "samples"), [(yolo_kit.GridBlocks(), []), (yolo_kit.Spoiled(1, 1.0), [[10]])]
)
def test_a_prefetcher_on_a_side_stream(dataset, samples):
    batches = prefetched(yolo_kit.loader(dataset), torch.cuda.Stream())
    assert list(map(indices, watch(lambda: yolo_kit.fit(detector(), batches)))) == samples


def test_a_read_waits_for_the_stream_that_wrote_its_values(monkeypatch):
    def wait_stream(stream, other, wait=torch.cuda.Stream.wait_stream):
        waits.append((stream, other))
        wait(stream, other)

    def run():
        engine, values = Session.active.engine, torch.zeros(4, device="cuda")
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        Check(engine).read([values.add_(1)], read.extend)
        with torch.cuda.stream(side):
            engine.flush()

    side, waits, read = torch.cuda.Stream(), [], []
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", wait_stream)
    assert watch(run) == []
    assert (waits, read[0].tolist()) == ([(side, torch.cuda.current_stream())], [1] * 4)


# Graphs


def test_our_thread_queries_no_event_during_a_capture():
    def look():
        with captures.postponed() as is_safe:
            looks.append(is_safe and event.query())

    def look_from_a_thread():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    values, event, looks = torch.ones(4, device="cuda"), torch.cuda.Event(), []
    event.record()
    with Patches() as patches:
        captures = internals.Captures(patches)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            values * 2
            look_from_a_thread()
        look_from_a_thread()
    assert looks == [False, True]
