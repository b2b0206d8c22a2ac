"""The eight orientations of EXIF and TIFF. 1 is upright."""

from detsan.datasets.normalization import Values

QUARTER_TURNS = (5, 6, 7, 8)


def upright(values: Values, orientation: int) -> Values:
    """Return a view of (H, W, ...) values that were stored in this orientation."""
    values = values.swapaxes(0, 1) if orientation in QUARTER_TURNS else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def annotated_size(
    stored_hw: tuple[int, int], orientation: int, declared_hw: tuple[float, ...] | None
) -> tuple[tuple[int, int], bool]:
    """Return the size of the image as annotated, and whether to apply its EXIF orientation.

    Annotation tools are assumed to show it upright, unless the declared size shows otherwise.
    """
    height, width = stored_hw
    if orientation not in QUARTER_TURNS or height == width:
        return stored_hw, orientation != 1
    return (stored_hw, False) if declared_hw == stored_hw else ((width, height), True)
