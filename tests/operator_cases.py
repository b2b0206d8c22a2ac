"""For each guarded operator: a call, the last value that it accepts and the first it refuses."""

import torch
import torch.nn.functional as F
from torch import tensor
from torchvision import ops

NAN, INF = float("nan"), float("inf")
OUT, LABEL, CHANCE = "index-out-of-bounds", "label-out-of-range", "probability-out-of-range"


def grid():
    return torch.arange(12.0).view(3, 4)


def features():
    return torch.arange(2 * 4 * 8 * 8.0).view(2, 4, 8, 8)


def write(index):
    values = grid()
    values[tensor([0, 1]), tensor([index, index])] = 1.0
    return values


def regions(pool, column, **options):
    def call(value):
        row = [0.0, 1, 1, 5, 5]
        row[column] = value
        return pool(features(), tensor([[1.0, 0, 0, 4, 4], row]), 2, **options)

    return call


def deform(offset):
    return ops.deform_conv2d(features(), torch.full((2, 2, 8, 8), offset), torch.ones(1, 4, 1, 1))


def scatter(method, *extra):
    return lambda i: getattr(grid(), method)(1, tensor([[i]]), torch.ones(1, 1), *extra)


def by_rows(method, *extra):
    return lambda i: getattr(grid(), method)(0, tensor([i]), torch.ones(1, 4), *extra)


CASES = {
    "index": (lambda i: grid()[:, tensor([0, i])], 3, 4, OUT),
    "index from the end": (lambda i: grid()[tensor([0, i])], -3, -4, OUT),
    "index after a mask": (lambda i: features()[tensor([True, False]), tensor([i])], 3, 4, OUT),
    "index of int32": (lambda i: grid()[tensor([i], dtype=torch.int32)], 2, 3, OUT),
    "many indices": (lambda i: grid()[tensor([0] * 99 + [i])], 2, 3, OUT),
    "write": (write, 3, 4, OUT),
    "accumulate": (lambda i: grid().index_put((tensor([i]),), tensor(1.0), True), 2, 3, OUT),
    "index_fill": (lambda i: grid().index_fill(1, tensor([i]), 0), -4, -5, OUT),
    "take": (lambda i: grid().take(tensor([i])), 11, 12, OUT),
    "put": (lambda i: grid().put(tensor([i]), tensor([0.0])), 11, 12, OUT),
    "gather": (lambda i: grid().gather(1, tensor([[i]])), 0, -1, OUT),
    "gather expanded": (lambda i: grid().gather(0, tensor([[i]]).expand(1, 4)), 2, 3, OUT),
    "take_along_dim": (lambda i: grid().take_along_dim(tensor([i])), 11, 12, OUT),
    "index_select": (lambda i: grid().index_select(-1, tensor([i])), 3, 4, OUT),
    "index_copy": (by_rows("index_copy"), 2, 3, OUT),
    "index_add": (by_rows("index_add_"), 2, 3, OUT),
    "index_reduce": (by_rows("index_reduce", "amax"), 2, 3, OUT),
    "scatter": (scatter("scatter"), 3, 4, OUT),
    "scatter a value": (lambda i: grid().scatter_(1, tensor([[i]]), 1.0), 3, 4, OUT),
    "scatter_add": (scatter("scatter_add_"), 3, 4, OUT),
    "scatter_reduce": (scatter("scatter_reduce", "sum"), 3, 4, OUT),
    "masked_scatter": (lambda n: grid().masked_scatter(grid() < n, torch.ones(2)), 2, 3, OUT),
    "embedding": (lambda i: F.embedding(tensor([i]), grid()), 2, 3, OUT),
    "embedding renorm": (lambda i: F.embedding(tensor([i]), grid(), max_norm=1), 2, 3, OUT),
    "embedding_bag": (lambda i: F.embedding_bag(tensor([[0, i]]), grid()), 2, 3, OUT),
    "max_unpool": (lambda i: F.max_unpool2d(torch.ones(1, 1, 1), tensor([[[i]]]), 2), 3, 4, OUT),
    "repeats": (lambda n: grid().repeat_interleave(tensor([1, n, 1]), 0), 0, -1, OUT),
    "repeats in all": (lambda n: torch.repeat_interleave(tensor([1, n]), output_size=3), 2, 3, OUT),
    "segments": (
        lambda n: torch.segment_reduce(torch.ones(3), "sum", lengths=tensor([3, n]), unsafe=True),
        0,
        -1,
        OUT,
    ),
    "cross_entropy": (lambda c: F.cross_entropy(grid(), tensor([0, 1, c])), 3, 4, LABEL),
    "ignored label": (lambda c: F.cross_entropy(grid(), tensor([0, 1, c])), -100, -1, LABEL),
    "dense labels": (lambda c: F.cross_entropy(features(), torch.full((2, 8, 8), c)), 3, 4, LABEL),
    "multi_margin": (lambda c: F.multi_margin_loss(grid(), tensor([0, 1, c])), 3, 4, LABEL),
    "one_hot": (lambda c: F.one_hot(tensor([c]), 4), 3, 4, LABEL),
    "bce input": (lambda p: F.binary_cross_entropy(tensor([p]), tensor([1.0])), 1.0, 1.01, CHANCE),
    "bce target": (lambda p: F.binary_cross_entropy(tensor([0.5]), tensor([p])), 0.0, 2.0, CHANCE),
    "bce of NaN": (lambda p: F.binary_cross_entropy(tensor([p]), tensor([1.0])), 0.5, NAN, CHANCE),
    "bernoulli": (lambda p: torch.bernoulli(tensor([p])), 1.0, 1.5, CHANCE),
    "poisson": (lambda rate: torch.poisson(tensor([rate])), 0.0, -0.1, CHANCE),
    "normal": (lambda std: torch.normal(tensor([1.0]), tensor([std])), 0.0, -0.1, CHANCE),
    "byte label": (lambda c: F.cross_entropy(grid(), tensor([0, 1, c]).byte()), 3, 156, LABEL),
    "multinomial": (lambda w: torch.multinomial(tensor([1.0, w]), 1), 0.0, -1.0, CHANCE),
    "multinomial of none": (lambda w: torch.multinomial(tensor([0.0, w]), 1), 1.0, 0.0, CHANCE),
    "roi_align": (regions(ops.roi_align, 0), 1, 2, "roi-batch-index"),
    "roi_align far": (regions(ops.roi_align, 0), 0, 100_000, "roi-batch-index"),
    "roi_pool": (regions(ops.roi_pool, 0), 0, -1, "roi-batch-index"),
    "ps_roi_align": (regions(ops.ps_roi_align, 0), 1, 2, "roi-batch-index"),
    "ps_roi_pool": (regions(ops.ps_roi_pool, 0), 1, NAN, "roi-batch-index"),
    "roi of NaN": (regions(ops.roi_align, 3, sampling_ratio=2), 1e9, NAN, "box-not-finite"),
    "roi too wide": (regions(ops.roi_align, 3), 50, 1e9, "roi-too-large"),
    "deform_conv2d": (deform, 1000.0, NAN, "non-finite-value"),
    "nms box": (
        lambda x: ops.nms(tensor([[0, 0, x, 5]]), tensor([1.0]), 0.5),
        5.0,
        INF,
        "box-not-finite",
    ),
    "nms score": (
        lambda s: ops.nms(tensor([[0.0, 0, 5, 5]]), tensor([s]), 0.5),
        -INF,
        NAN,
        "non-finite-value",
    ),
}
