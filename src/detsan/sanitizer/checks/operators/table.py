"""The operators that are checked, and the check for each. To check another, add a row.

A check must never read a tensor's values: on a GPU that would stall every operator. Trailing
arguments that have their default values are not passed.
"""

import math
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from detsan.sanitizer.checks.operators import preconditions as need
from detsan.sanitizer.checks.operators.op_call import OpCall

Validator = Callable[[OpCall], None]

_INT32_MAX = 2**31 - 1
_UINT8_MAX = 255
_FINITE = sys.float_info.max
_MAX_ADAPTIVE_ROI = 100_000  # roi_align allocates for every pixel of a region
_MASKS = (torch.bool, torch.uint8)


def _axis_size(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.dim() else 1


def advanced_index(op: OpCall, written: bool = False) -> None:
    source, indices = op.args[0], op.args[1]
    axis = 0
    safe = op.args[1] = list(indices)
    if len(indices) > 1 and any(index is not None and not index.numel() for index in indices):
        return  # they broadcast to nothing, so none is used
    for n, index in enumerate(indices):
        if index is None:
            axis += 1
        elif index.dtype in _MASKS:
            axis += index.dim()
        else:
            size = source.shape[axis]
            safe[n] = op.require(index, -size, size - 1, need.INDEX, axis, written)
            axis += 1


def along_axis(op: OpCall, wraps: bool = False) -> None:
    source, axis, index = op.args[:3]
    size = _axis_size(source, axis)
    axis %= max(source.dim(), 1)
    op.args[2] = op.require(index, -size * wraps, size - 1, need.INDEX, axis, wraps)


def flat_index(op: OpCall, written: bool = False) -> None:
    size = op.args[0].numel()
    op.args[1] = op.require(op.args[1], -size, size - 1, need.FLAT_INDEX, 0, written)


def table_rows(op: OpCall) -> None:
    op.args[1] = op.require(op.args[1], 0, len(op.args[0]) - 1, need.TABLE_ROW)


def bags(op: OpCall) -> None:
    table_rows(op)
    op.args[2] = op.require(op.args[2], 0, op.args[1].numel(), need.BAG_OFFSET)


def unpool(op: OpCall) -> None:
    size = math.prod(op.args[2])
    op.args[1] = op.require(op.args[1], 0, size - 1, need.FLAT_INDEX)


def masked_scatter(op: OpCall) -> None:
    destination, mask, source = op.args
    if source.numel() >= destination.numel():
        return
    mask = mask.expand_as(destination)
    count = mask.sum()
    if op.require(count, 0, source.numel(), need.MASK_COUNT) is not count:
        op.args[1] = mask & (mask.flatten().cumsum(0).view(mask.shape) <= source.numel())


def repeats(op: OpCall) -> None:
    counts = op.args[0] = op.require(op.args[0], 0, sys.maxsize, need.COUNT)
    wanted = op.kwargs.get("output_size")
    if wanted is None or not counts.numel():
        return
    total = counts.sum()
    if op.require(total, wanted, wanted, need.TOTAL) is not total:
        ends = counts.cumsum(0, dtype=counts.dtype).clamp_(max=wanted)
        ends[-1:].fill_(wanted)
        op.args[0] = ends.diff(prepend=ends.new_zeros(1))


def segment_lengths(op: OpCall) -> None:
    if (lengths := op.kwargs.get("lengths")) is not None:
        op.kwargs["lengths"] = op.require(lengths, 0, sys.maxsize, need.COUNT)


def class_targets(op: OpCall, first: int = 0) -> None:
    scores, targets, _, _, ignored_label = op.args[first : first + 5]
    classes = scores.shape[min(1, scores.dim() - 1)]
    if targets.dtype is torch.uint8 and not 0 <= ignored_label <= _UINT8_MAX:
        # Comparing with -100 would match label 156.
        op.args[first + 1] = op.require(targets, 0, classes - 1, need.CLASS)
        return
    ignored = targets == ignored_label
    counted = targets.masked_fill(ignored, 0)
    safe = op.require(counted, 0, classes - 1, need.CLASS)
    if safe is not counted:
        op.args[first + 1] = torch.where(ignored, targets, safe)


def margin_targets(op: OpCall, lowest: int = 0) -> None:
    classes = _axis_size(op.args[0], -1)
    op.args[1] = op.require(op.args[1], lowest, classes - 1, need.CLASS)


def one_hot(op: OpCall) -> None:
    if len(op.args) > 1 and op.args[1] > 0:
        op.args[0] = op.require(op.args[0], 0, op.args[1] - 1, need.CLASS)


def cross_entropy(op: OpCall, first: int = 0) -> None:
    args = op.args
    args[first] = op.require(args[first], 0, 1, need.PROBABILITY)
    args[first + 1] = op.require(args[first + 1], 0, 1, need.PROBABILITY_TARGET)


def probabilities(op: OpCall, position: int) -> None:
    op.args[position] = op.require(op.args[position], 0, 1, need.PROBABILITY)


def not_negative(op: OpCall, position: int, precondition: need.Precondition) -> None:
    op.args[position] = op.require(op.args[position], 0, math.inf, precondition)


def sampling_weights(op: OpCall) -> None:
    weights = op.args[0] = op.require(op.args[0], 0, _FINITE, need.WEIGHT)
    if not weights.numel():
        return
    possible = (weights > 0).sum(-1, keepdim=True)
    if op.require(possible, 1, sys.maxsize, need.WEIGHT_SUM) is not possible:
        op.args[0] = weights.masked_fill(possible == 0, 1)


def regions(op: OpCall, adaptive_at: int | None = None) -> None:
    features, rois, scale, height, width = op.args[:5]
    count, images = rois.shape[0], features.shape[0]
    values = count * features.shape[1] * height * width
    if values > _INT32_MAX and "ps_" not in op.name:
        op.refuse(values, _INT32_MAX, need.ROI_OUTPUT)
    if count and not images:
        op.refuse(0, -1, need.ROI_IMAGE)
        features = op.args[0] = features.new_zeros(1, *features.shape[1:])
    adaptive = adaptive_at is not None and op.args[adaptive_at] <= 0 and scale > 0
    reach = max(_MAX_ADAPTIVE_ROI, 2 * max(features.shape[2:])) / scale if adaptive else None
    _region_rows(op, images, reach)
    if features.numel() > _INT32_MAX:  # the kernels compute a plane's offset as an int
        planes = _INT32_MAX // (features.shape[2] * features.shape[3]) + 1
        _region_rows(op, max(planes // features.shape[1], 1), precondition=need.ROI_OFFSET)


def regions_backward(op: OpCall) -> None:
    # roi_align has two more arguments after the shape of its input.
    _region_rows(op, op.args[-6 if op.name.endswith(":_roi_align_backward") else -4])


def _region_rows(
    op: OpCall,
    images: int,
    reach: float | None = None,
    precondition: need.Precondition = need.ROI_IMAGE,
) -> None:
    rois = op.args[1]
    limit, too_far = (_FINITE, need.ROI_FINITE) if reach is None else (reach, need.ROI_EXTENT)
    has_bad_image = op.needs_clamp(rois.select(1, 0), 0, images - 1, precondition)
    # The second range is for the coordinates. Valid image numbers lie in it too.
    if op.needs_clamp(rois, -limit, limit, too_far) or has_bad_image:
        safe = op.args[1] = (rois.detach() if rois.requires_grad else rois).nan_to_num(0)
        largest = torch.finfo(rois.dtype).max
        safe.select(1, 0).clamp_(0, min(images - 1, largest))
        if limit < largest:
            safe.clamp_(-limit, limit)


def offsets(op: OpCall, position: int) -> None:
    op.args[position] = op.require(op.args[position], -_FINITE, _FINITE, need.OFFSET)


def suppression(op: OpCall) -> None:
    op.require(op.args[0], -_FINITE, _FINITE, need.NMS_BOX)
    op.require(op.args[1], -math.inf, math.inf, need.NMS_SCORE)


def embedding_backward(op: OpCall) -> None:
    op.args[1] = op.require(op.args[1], 0, op.args[2] - 1, need.TABLE_ROW)


def _rows(namespace: str, table: dict[str, Validator]) -> dict[str, Validator]:
    return {f"{namespace}::{n}": check for names, check in table.items() for n in names.split()}


# Operators that are not listed, such as index_put and index_fill, are built on those that are.
ATEN = _rows(
    "aten",
    {
        "index.Tensor index.Tensor_out": advanced_index,
        "_index_put_impl_": partial(advanced_index, written=True),
        "index_fill_.int_Scalar index_fill_.int_Tensor": partial(along_axis, wraps=True),
        "take take.out": flat_index,
        "put_": partial(flat_index, written=True),
        "gather gather.out index_select index_select.out": along_axis,
        "index_copy index_copy_ index_copy.out index_add index_add_ index_add.out": along_axis,
        "index_reduce index_reduce_ index_reduce.out": along_axis,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce": along_axis,
        "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce": along_axis,
        "scatter.src_out scatter.value_out scatter.reduce_out scatter.value_reduce_out": along_axis,
        "scatter_add scatter_add_ scatter_add.out": along_axis,
        "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out": along_axis,
        "masked_scatter_": masked_scatter,
        "embedding embedding_renorm_": table_rows,
        "_embedding_bag _embedding_bag_forward_only": bags,
        "max_unpool2d max_unpool2d.out max_unpool3d max_unpool3d.out": unpool,
        "repeat_interleave.Tensor": repeats,
        "segment_reduce": segment_lengths,
        "nll_loss_forward nll_loss_forward.output": class_targets,
        "nll_loss2d_forward nll_loss2d_forward.output": class_targets,
        "multi_margin_loss multi_margin_loss.out": margin_targets,
        "multilabel_margin_loss_forward": partial(margin_targets, lowest=-1),
        "one_hot": one_hot,
        "binary_cross_entropy binary_cross_entropy.out": cross_entropy,
        "bernoulli.out": partial(probabilities, position=0),
        "bernoulli_.Tensor": partial(probabilities, position=1),
        "poisson": partial(not_negative, position=0, precondition=need.RATE),
        "normal.float_Tensor normal.Tensor_Tensor": partial(
            not_negative, position=1, precondition=need.DEVIATION
        ),
        "multinomial multinomial.out": sampling_weights,
    },
)

TORCHVISION = _rows(
    "torchvision",
    {
        "roi_align ps_roi_align": partial(regions, adaptive_at=5),
        "roi_pool ps_roi_pool": regions,
        "deform_conv2d": partial(offsets, position=2),
        "nms": suppression,
    },
)

# Autograd saves the original arguments. So if a run continues after a value was clamped, its
# backward pass needs the same clamp. These operators are checked only after the first clamp.
BACKWARD = _rows(
    "aten",
    {
        "nll_loss_backward nll_loss2d_backward": partial(class_targets, first=1),
        "binary_cross_entropy_backward": partial(cross_entropy, first=1),
        "embedding_dense_backward": embedding_backward,
    },
) | _rows(
    "torchvision",
    {
        "_roi_align_backward _roi_pool_backward": regions_backward,
        "_ps_roi_align_backward _ps_roi_pool_backward": regions_backward,
        "_deform_conv2d_backward": partial(offsets, position=3),
    },
)
