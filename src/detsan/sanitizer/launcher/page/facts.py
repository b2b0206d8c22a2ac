"""The table that compares the inputs of training with those of validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detsan.detection.targets import BoxConvention
from detsan.detection.targets.conventions import describe_convention
from detsan.findings import counted
from detsan.pages.drawing.arrays import Normalization
from detsan.sanitizer.runtime.previews import Preview

_MANY_CLIPPED = 0.02


@dataclass
class Fact:
    name: str
    values: list[str]  # for training and for validation


def list_facts(
    previews: Sequence[Preview | None],
    conventions: Sequence[BoxConvention | None],
    normalization: Normalization,
) -> list[Fact]:
    columns = [
        _facts_of(preview, convention, normalization) if preview and convention else {}
        for preview, convention in zip(previews, conventions, strict=True)
    ]
    names = dict.fromkeys(name for column in columns for name in column)
    facts = (Fact(name, [column.get(name, "") for column in columns]) for name in names)
    return [fact for fact in facts if any(fact.values)]


def _facts_of(
    preview: Preview, convention: BoxConvention, normalization: Normalization
) -> dict[str, str]:
    images = preview.images
    ranges = np.array([image.value_range for image in images])
    clipped = normalization.clipped_share([image.values for image in images])
    return {
        "When": _when(preview),
        "Given to": preview.model or "no model: these are as the loader served them",
        "Size": _size(preview),
        "Dtype": ", ".join(dict.fromkeys(image.dtype for image in images)),
        "Values": f"{np.fmin.reduce(ranges[:, 0]):.4g} to {np.fmax.reduce(ranges[:, 1]):.4g}",
        "Channel means": _channel_means(preview),
        "Clipped": f"{clipped:.0%} of the values lie past black or white"
        if clipped > _MANY_CLIPPED
        else "",
        "Boxes": _boxes(preview, convention),
        "Predictions": "" if preview.is_training else _predictions(preview),
    }


def _when(preview: Preview) -> str:
    if preview.is_training and not preview.model:
        when = "the first batch"
    elif preview.is_training:
        when = f"from step {preview.steps:,}"
    elif preview.steps:
        when = f"after {counted(preview.steps, 'training step')}"
    else:
        when = "before any training step"
    return when if preview.rank is None else f"{when}, on rank {preview.rank}"


def _size(preview: Preview) -> str:
    shapes = np.array([image.shape for image in preview.images])
    channels, heights, widths = (
        f"{low}" if low == high else f"{low}..{high}"
        for low, high in zip(shapes.min(0), shapes.max(0), strict=True)
    )
    drawn = {"1": " channel", "2": " channels (the first is drawn)", "3": " channels"}
    return f"{widths} x {heights}, {channels}{drawn.get(channels, ' channels (3 are drawn)')}"


def _channel_means(preview: Preview) -> str:
    channels = preview.images[0].values.shape[2]
    alike = [image.values for image in preview.images if image.values.shape[2] == channels]
    means = [np.ma.masked_invalid(values).mean((0, 1), np.float64) for values in alike]
    return ", ".join(f"{mean:.3g}" for mean in np.ma.stack(means).mean(0).filled(np.nan))


def _predictions(preview: Preview) -> str:
    found = [image.predictions for image in preview.images if image.predictions]
    if not found:
        return "none drawn: detsan cannot decode what the model returned"
    best = [own.scores[0] for own in found if own.scores is not None and len(own.scores)]
    return f"the highest score is {max(best):.3g}" if best else "the model returned none"


def _boxes(preview: Preview, convention: BoxConvention) -> str:
    if not any(image.targets for image in preview.images):
        return "none drawn: detsan found no targets"
    basis = "as the model expects" if preview.convention else "assumed"
    text = f"{describe_convention(convention)} ({basis})"
    if preview.targets_from != preview.model:
        text += f", taken from {preview.targets_from}"
    return text + ", and drawn without their angles" * preview.is_rotated
