"""Writing a detector as an ONNX model, which must give the same detections as PyTorch."""

import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from detsan import __version__
from detsan.datasets import PixelConversion
from detsan.datasets.folders import IMAGE_SUFFIXES
from detsan.datasets.images.arrays import PERCENTILES
from detsan.datasets.pixels import Pixels, UnreadableImageError
from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.training.data.transforms import resized_input
from detsan.training.exporting.onnx_graphs import PADDING_LABEL, build_graph
from detsan.training.models import Detections, Detector
from detsan.training.settings import RunSettings
from detsan.training.tiling import cut_into_tiles

_OPSET = 17
_TRACED_SHAPE = (3, 3, 96, 160)  # unlike the test batches, so the check finds a hard-coded size
_SHAPES: dict[str, tuple[int | str, ...]] = {
    "image": ("batch", 3, "height", "width"),
    "boxes": ("batch", "objects", 4),
    "labels": ("batch", "objects"),
    "scores": ("batch", "objects"),
    "masks": ("batch", "objects", "height", "width"),
}

_MAX_IMAGES_PER_FOLDER, _MAX_IMAGES = 4, 16
_BOX_TOLERANCE_PX, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 1e-3, 0.02
# Rounding can change which of two close scores wins in NMS. A real bug changes far more.
_MIN_AGREEMENT = 0.9


def write_onnx(
    detector: Detector,
    settings: RunSettings,
    path: Path,
    image: Path | None,
    min_scores: Sequence[float] | None = None,
) -> Path:
    """Write the model to `path`, but only if onnxruntime gives the detections of `detector`."""
    test_image = _find_test_image(detector, settings, image)
    model = _trace(detector)
    onnx.helper.set_model_props(model, _metadata(settings, min_scores))
    serialized = model.SerializeToString()
    _check_model(serialized, detector, test_image)
    with replacing(path) as partial:
        partial.write_bytes(serialized)
    return path


def _trace(detector: Detector) -> onnx.ModelProto:
    graph, file = build_graph(detector), io.BytesIO()
    axes = {
        name: {axis: size for axis, size in enumerate(_SHAPES[name]) if isinstance(size, str)}
        for name in ("image", *graph.outputs)
    }
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # `_check_model` tests what the tracer warns about
            torch.onnx.export(
                graph,
                (torch.full(_TRACED_SHAPE, 0.5),),
                file,  # type: ignore[arg-type]
                input_names=["image"],
                output_names=list(graph.outputs),
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,  # torchvision registers its operators with the tracing exporter
            )
    except RuntimeError as error:  # a timm backbone may hold any operator
        reason = str(error).partition("\n")[0]
        raise DetsanError(f"PyTorch cannot write this model as ONNX: {reason}") from error
    model = onnx.load_from_string(file.getvalue())
    for output in model.graph.output:  # the exporter loses track of some fixed sizes
        kind = output.type.tensor_type.elem_type
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, kind, _SHAPES[output.name]))
    return model


def _normalization(conversion: PixelConversion) -> dict[str, object]:
    method = conversion.normalization
    return {
        "method": method,
        "percentiles": PERCENTILES if method == "percentile" else (0, 100),
        "applies_to": "each channel of an image with more than 8 bits; others are divided by 255",
        "formula": "clip((value - low) / (high - low), 0, 1)",
    }


def _metadata(settings: RunSettings, min_scores: Sequence[float] | None) -> dict[str, str]:
    size = settings.image_size
    values = {
        "detsan_version": __version__,
        "model": settings.model,
        "class_names": settings.class_names,
        "category_ids": [category.id for category in settings.categories],
        "min_scores": min_scores,
        "input": "RGB from 0 to 1, resized but neither padded nor normalized",
        "padding_label": PADDING_LABEL,
        "channels": settings.pixels.channels,
        "normalization": _normalization(settings.pixels),
        "resize": {"shorter": size.shorter, "longer": size.longer, "filter": "bilinear"},
        "resize_scale": "min(shorter / min(height, width), longer / max(height, width))",
        "tiling": msgspec.to_builtins(settings.tiling),
    }
    return {key: json.dumps(value) for key, value in values.items()}


@torch.no_grad()
def _find_test_image(detector: Detector, settings: RunSettings, image: Path | None) -> Tensor:
    """Find an input that gives detections. Without detections, any two models would agree."""
    dataset_images = islice(_images_under(settings.dataset, settings.pixels), _MAX_IMAGES)
    others = chain(dataset_images, _synthetic_images())
    for pixels in [settings.pixels.read(image)] if image else others:
        for test_image in _inputs(pixels, settings):
            if len(detector.detect([test_image])[0].scores):
                return test_image
    raise DetsanError(
        f"the detector finds nothing in {image or 'any available image'}, so the ONNX model cannot "
        "be checked: use --image to pass an image that shows its objects"
    )


@torch.no_grad()
def _check_model(model: bytes, detector: Detector, test_image: Tensor) -> None:
    """Compare the ONNX model with `detector` on a batch of two images, and on a crop alone."""
    height, width = test_image.shape[1:]
    agreed = total = 0
    crop = test_image[:, : height - height // 3, : width - width // 7]
    batches = [torch.stack([test_image, test_image.flip(2)]), crop[None]]
    for image, outputs in zip(chain(*batches), _run(model, batches), strict=True):
        (expected,) = detector.detect([image])
        agreed += _count_agreed(expected, image.shape[1:], *outputs)
        total += max(len(expected.scores), len(outputs[0]))
    if agreed < _MIN_AGREEMENT * total:
        raise DetsanError(
            f"onnxruntime agrees with PyTorch on only {agreed} of {total} detections, so the ONNX "
            "model was not saved. Use --format state-dict to export the weights"
        )


def _run(model: bytes, batches: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the outputs for each image, without their padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        outputs = [session.run(None, {"image": b.contiguous().numpy()}) for b in batches]
    except Exception as error:  # onnxruntime's errors share no base class
        raise DetsanError(
            f"onnxruntime cannot run the model, so it was not saved: {error}"
        ) from error
    for arrays in outputs:
        for image, labels in enumerate(arrays[1]):
            yield [torch.from_numpy(array[image][labels != PADDING_LABEL]) for array in arrays]


def _count_agreed(
    expected: Detections,
    size_hw: Sequence[int],
    boxes: Tensor,
    labels: Tensor,
    scores: Tensor,
    masks: Tensor | None = None,
) -> int:
    is_match = (
        ((expected.boxes_xyxy[:, None] - boxes).abs() <= _BOX_TOLERANCE_PX).all(2)
        & ((expected.scores[:, None] - scores).abs() <= _SCORE_TOLERANCE)
        & (expected.labels[:, None] == labels)
    )
    if masks is not None:
        for matches, mask in zip(is_match, expected.masks(size_hw), strict=True):
            differing = ((masks[matches] >= 0.5) != mask).sum((1, 2))
            matches[matches.clone()] = differing <= 1 + _MASK_TOLERANCE * mask.sum()
    return int(is_match.any(1).sum())


def _inputs(pixels: Pixels, settings: RunSettings) -> Iterator[Tensor]:
    if (tiling := settings.tiling) is None:
        yield resized_input(pixels, settings.image_size.scale(*pixels.shape[:2]))
        return
    for tile in cut_into_tiles(pixels.shape[:2], tiling.side, tiling.overlap):
        left, top, right, bottom = tile.window_xyxy
        yield resized_input(pixels[top:bottom, left:right], tiling.scale)


def _images_under(root: str, conversion: PixelConversion) -> Iterator[Pixels]:
    """Yield a few images per folder, since some folders hold masks. `root` may no longer exist."""
    for folder, subfolders, names in os.walk(root):
        subfolders.sort()
        images = sorted(name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        for name in images[:_MAX_IMAGES_PER_FOLDER]:
            with suppress(UnreadableImageError):
                yield conversion.read(Path(folder, name))


def _synthetic_images() -> Iterator[Pixels]:
    """Yield colored squares, in which most detectors find something. Noise avoids tied scores."""
    rng = np.random.default_rng(0)
    for side in (16, 40, 80):
        squares = rng.integers(0, 224, (240 // side, 320 // side, 3), np.uint8)
        yield squares.repeat(side, 0).repeat(side, 1) + rng.integers(0, 32, (240, 320, 3), np.uint8)
