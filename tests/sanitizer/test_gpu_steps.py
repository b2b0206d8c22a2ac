"""Threads, streams, graphs, forks and failing kernels on a CUDA device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import yolo_kit
from gpu_kit import on_gpu, run_on_gpu
from scripts import indices, is_blamed, only, watch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import ops

import detsan

pytestmark = pytest.mark.gpu


def class_loss(output, rows):
    return F.cross_entropy(yolo_kit.at_objects(output, rows)[:, 5:], rows[:, 1].long())


def batches(dataset=None):
    return on_gpu(yolo_kit.loader(dataset or yolo_kit.GridBlocks(12)))


def test_a_probe_of_batch_sizes_may_overflow():
    def train():
        model = yolo_kit.Detector(class_loss).cuda()
        with torch.autocast("cuda"):
            (model.net(torch.rand(2, 3, 64, 64, device="cuda")).sum() * 1e6).backward()
        assert not all(weight.grad.isfinite().all() for weight in model.parameters())
        yolo_kit.fit(model, batches())

    assert watch(train) == []


def test_a_thread_that_indexes_on_its_own_stream():
    stream = torch.cuda.Stream()

    def look_up(size, last):
        with torch.cuda.stream(stream):
            return torch.zeros(size, device="cuda")[torch.tensor([0, last], device="cuda")]

    def train(past_the_end):
        def loss(output, rows):
            pool.submit(look_up, 1000, 999 + past_the_end).result()
            return class_loss(output, rows)

        with ThreadPoolExecutor(1) as pool:
            yolo_kit.fit(yolo_kit.Detector(loss).cuda(), batches())

    assert watch(lambda: train(False)) == []
    assert "index 1000" in only(watch(lambda: train(True)), "index-out-of-bounds").message


def test_a_whole_step_in_a_graph_is_a_blind_spot():
    model = yolo_kit.Detector(class_loss).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, side = next(batches()), torch.cuda.Stream()
    with detsan.sanitize() as report:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model(*batch).backward()
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(*batch).backward()
            optimizer.step()
    assert report.findings == []
    assert report.summary["not_seen"] == [
        "loads of weights into Detector before watching began",
        "what CUDA graphs replay",
    ]


def test_the_warm_up_of_compiled_graphs_keeps_nothing_in_their_pool():
    convolution = nn.Conv2d(3, 4, 1).cuda()
    images, regions = torch.rand(1, 3, 8, 8).cuda(), torch.tensor([[0.0, 0, 0, 2, 2]]).cuda()

    @torch.compile(backend="cudagraphs")
    def loss_of(images, regions):
        return ops.roi_pool(convolution(images), regions * 2, 2).square().mean()

    def train():
        for _ in range(2):
            torch.compiler.cudagraph_mark_step_begin()
            convolution.zero_grad()
            loss_of(images, regions).backward()
        torch._dynamo.utils.counters.clear()  # or later sessions would see compiled code

    assert watch(train) == []


def test_a_worker_is_forked_while_a_check_holds_a_prefetched_tensor():
    def run():
        with torch.cuda.stream(torch.cuda.Stream()):
            labels = torch.zeros(2, 1, dtype=torch.long, device="cuda")
        labels.record_stream(torch.cuda.current_stream())
        torch.rand(2, 3, device="cuda").gather(1, labels)
        del labels
        assert len(list(DataLoader([1, 2], num_workers=1, multiprocessing_context="fork"))) == 2

    assert watch(run) == []


def test_a_bad_label_never_reaches_the_kernel_of_autograd_grad():
    model = yolo_kit.Detector(class_loss).cuda()

    def train():
        for batch in batches(yolo_kit.Spoiled(0, 5)):
            torch.autograd.grad(model(*batch), list(model.parameters()))

    assert indices(watch(train)[-1]) == [10]
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_a_nan_keeps_its_origin_when_it_moves_to_the_device():
    class Model(yolo_kit.Detector):
        def forward(self, images, rows):
            wanted = (rows[:, 4] / rows[:, 4]).cuda()  # blame
            return (self.net(images.cuda()).mean() - wanted).square().mean()

    loader = yolo_kit.loader(yolo_kit.Spoiled(3, 0.0))
    finding = only(
        watch(lambda: yolo_kit.fit(Model(None).cuda(), loader), ignore=["box"]), "non-finite-value"
    )
    assert is_blamed(finding)
    assert indices(finding) == [10]


class Root(nn.Linear):
    def forward(self, images, sizes):
        return (super().forward(images.mean((2, 3))).exp() * sizes).sqrt().mean()[None]  # blame


@pytest.mark.simulated
def test_a_nan_gradient_in_a_replica():
    model, data = nn.DataParallel(Root(3, 2).cuda()), (torch.rand(8, 3, 8, 8), torch.ones(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data[1][7, 0] = 0

    def train():
        for batch in on_gpu(DataLoader(TensorDataset(*data), 4)):
            optimizer.zero_grad()
            model(*batch).mean().backward()
            optimizer.step()

    finding = only(watch(train), "non-finite-gradient")
    assert is_blamed(finding)
    assert indices(finding) == [7]


@pytest.mark.simulated
def test_a_rerun_leaves_the_generator_of_a_second_device_alone():
    class Model(nn.Linear):
        def forward(self, values):
            return super().forward(F.dropout(values)).mean() / 0 * 0

    def draws_after_a_skipped_step():
        torch.manual_seed(0)
        model = Model(4, 1).to("cuda:1")
        for values in DataLoader(torch.rand(4, 4), 2):
            model(values.to("cuda:1"))
        drawn.append(torch.rand(4, device="cuda:1").tolist())

    drawn = []
    draws_after_a_skipped_step()
    only(watch(draws_after_a_skipped_step), "non-finite-value", "warning")
    assert drawn[0] == drawn[1]


@pytest.mark.simulated
@pytest.mark.parametrize("first_read", ["loss.item()", "None"], ids=["the script's", "ours"])
def test_an_unguarded_kernel_that_asserts(tmp_path, first_read):
    source = f"""
        import fakecuda, gpu_kit, torch, yolo_kit

        model = yolo_kit.network().cuda()
        loader = torch.utils.data.DataLoader(yolo_kit.GridBlocks(), 4, collate_fn=yolo_kit.collate)
        for step, (images, rows) in enumerate(gpu_kit.on_gpu(loader)):
            loss = yolo_kit.at_objects(model(images), rows).mean()
            if step == 2:
                fakecuda.device_assert()
            {first_read}
            loss.backward()
    """
    finding = only(run_on_gpu(tmp_path, source).report.findings, "device-error", "error")
    assert (finding.step, finding.samples) == (2, ())
    assert [sample["index"] for sample in finding.evidence["batch"]] == [8, 9, 10, 11]
    assert "detsan checks the indices" in finding.notes[0]


@pytest.mark.simulated
def test_a_steady_step_launches_at_most_15_percent_more_kernels():
    import fakecuda
    import kit

    def count():
        model = kit.mask_rcnn().cuda().train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for batch in on_gpu(kit.loader(kit.Blocks(10), shuffle=False)):
            before = fakecuda.total("launches")
            optimizer.zero_grad()
            sum(model(*batch).values()).backward()
            optimizer.step()
        launches.append(fakecuda.total("launches") - before)

    launches = []
    count()
    watch(count)
    assert launches[0] < launches[1] <= 1.15 * launches[0]
