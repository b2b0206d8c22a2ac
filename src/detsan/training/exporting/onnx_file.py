"""Writing a detector as an ONNX model, with metadata on how to use it."""

import io
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec
import onnx
import torch

from detsan import __version__
from detsan.datasets import PixelConversion
from detsan.datasets.normalization import PERCENTILES
from detsan.errors import DetsanError
from detsan.files import replacing
from detsan.training.exporting.onnx_check import check_model, find_test_image
from detsan.training.exporting.onnx_graphs import build_graph
from detsan.training.models import Detector
from detsan.training.settings import RunSettings

_OPSET = 17
_TRACED_HW = (96, 160)  # unlike the test image, so that the check finds a hard-coded size
_SHAPES: dict[str, tuple[int | str, ...]] = {
    "image": (3, "height", "width"),
    "boxes": ("objects", 4),
    "labels": ("objects",),
    "scores": ("objects",),
    "masks": ("objects", "height", "width"),
}


def write_onnx(
    detector: Detector,
    settings: RunSettings,
    path: Path,
    image: Path | None,
    min_scores: Sequence[float] | None = None,
) -> Path:
    """Write the model to `path`, but only if onnxruntime gives the detections of `detector`."""
    test_image = find_test_image(detector, settings, image)
    model = _trace(detector)
    onnx.helper.set_model_props(model, _metadata(settings, min_scores))
    serialized = model.SerializeToString()
    check_model(serialized, detector, test_image)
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
            warnings.simplefilter("ignore")  # `check_model` tests what the tracer warns about
            torch.onnx.export(
                graph,
                (torch.full((3, *_TRACED_HW), 0.5),),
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
        "input": "RGB from 0 to 1, resized but neither padded nor normalised",
        "channels": settings.pixels.channels,
        "normalization": _normalization(settings.pixels),
        "resize": {"shorter": size.shorter, "longer": size.longer, "filter": "bilinear"},
        "resize_scale": "min(shorter / min(height, width), longer / max(height, width))",
        "tiling": msgspec.to_builtins(settings.tiling),
    }
    return {key: json.dumps(value) for key, value in values.items()}
