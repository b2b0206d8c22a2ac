"""The summary before the first step: what is left out, and what will be trained."""

from detsan.findings import counted
from detsan.findings.terminal import Terminal
from detsan.training.data.selection import Selection
from detsan.training.settings import RunSettings, Tiling
from detsan.training.system.devices import choose_device


def dataset_counts(selection: Selection) -> dict[str, int]:
    """Count the images and objects, for the summary of a run's report."""
    subset, split = selection.subset, selection.split
    return {
        "images": len(subset.usable_images),
        "objects": len(subset.usable_objects),
        "images_left_out": int((~subset.usable_images).sum()),
        "objects_left_out": int((~subset.usable_objects).sum()),
        "train_images": len(split.train),
        "validation_images": len(split.validation),
    }


def show_plan(terminal: Terminal, selection: Selection, settings: RunSettings) -> None:
    counts = dataset_counts(selection)
    left_out = [
        counted(counts[f"{noun}s_left_out"], noun)
        for noun in ("image", "object")
        if counts[f"{noun}s_left_out"]
    ]
    if left_out:
        terminal.status(f"left out {' and '.join(left_out)}; your files are unchanged")
    if selection.split.note:
        terminal.status(selection.split.note)
    terminal.status(
        f"training on {counted(counts['train_images'], 'image')} and validating on "
        f"{counts['validation_images']:,}, with {counted(len(settings.categories), 'class')}"
    )
    regions = int((selection.is_ignore_region & selection.subset.usable_objects).sum())
    sources = {"mask": len(selection.ignore_masks), "crowd or difficult object": regions}
    ignored = [counted(count, noun) for noun, count in sources.items() if count]
    if ignored:
        terminal.status(f"ignoring the regions of {' and '.join(ignored)}")
    if settings.tiling:
        terminal.status(_describe_tiling(settings, settings.tiling))
    schedule = settings.schedule
    images = schedule.batch_size * schedule.accumulate * settings.ranks
    side = max(settings.augmentation.longer_sides, default=settings.image_size.longer)
    ranks = f" with {settings.ranks} ranks" if settings.ranks > 1 else ""
    terminal.status(
        f"{settings.model} on {settings.detector.name}, "
        f"up to {side} px, {counted(schedule.epochs, 'epoch')} "
        f"with {counted(images, 'image')} per step, "
        f"in {settings.precision} on {choose_device().type}{ranks}"
    )


def _describe_tiling(settings: RunSettings, tiling: Tiling) -> str:
    plan = f"training on crops of {tiling.side} px, and validating on overlapping tiles"
    if settings.options.tile:
        return plan
    return f"objects would be too small in a resized image: {plan} (--tile 0 uses whole images)"
