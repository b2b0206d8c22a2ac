"""Generating the .cfg of YOLOv3 and YOLOv3-tiny, for any classes and anchors."""

from collections.abc import Callable, Sequence

from detsan.training.models.darknet.cfg import Section, render

Anchors = Sequence[tuple[float, float]]  # widths and heights, smallest first

_DARKNET_53 = ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))  # filters, and residual blocks


class _Layers:
    def __init__(self, classes: int, anchors: Anchors, side: int) -> None:
        self._classes, self._anchors = classes, anchors
        self._sections: list[Section] = []
        self.add("net", batch=1, subdivisions=1, width=side, height=side, channels=3)

    def add(self, kind: str, **values: object) -> int:
        """Append a section, and return the layer number that a route uses for it."""
        self._sections.append(Section(kind, {key.rstrip("_"): str(v) for key, v in values.items()}))
        return len(self._sections) - 2

    def conv(self, filters: int, size: int, stride: int = 1) -> int:
        shape = {"filters": filters, "size": size, "stride": stride, "pad": 1}
        return self.add("convolutional", batch_normalize=1, **shape, activation="leaky")

    def join(self, coarse: int, filters: int, fine: int) -> None:
        self.add("route", layers=coarse)
        self.conv(filters, 1)
        self.add("upsample", stride=2)
        self.add("route", layers=f"-1,{fine}")

    def predict(self, filters: int, scale: int) -> None:
        self.conv(filters, 3)
        outputs = 3 * (5 + self._classes)
        self.add("convolutional", filters=outputs, size=1, stride=1, pad=1, activation="linear")
        self.add(
            "yolo",
            mask=",".join(str(3 * scale + n) for n in range(3)),
            anchors=", ".join(f"{width:g},{height:g}" for width, height in self._anchors),
            classes=self._classes,
            num=len(self._anchors),
            jitter=0.3,
            ignore_thresh=0.7,
            truth_thresh=1,
            random=1,
        )

    def __str__(self) -> str:
        return render(self._sections)


def yolov3(classes: int, anchors: Anchors, side: int = 416) -> str:
    layers, stages = _Layers(classes, anchors, side), []
    layers.conv(32, 3)
    for filters, blocks in _DARKNET_53:
        layers.conv(filters, 3, stride=2)
        for _ in range(blocks):
            layers.conv(filters // 2, 1)
            layers.conv(filters, 3)
            last = layers.add("shortcut", from_=-3, activation="linear")
        stages.append(last)
    for scale, filters in ((2, 512), (1, 256), (0, 128)):
        for _ in range(2):
            layers.conv(filters, 1)
            layers.conv(2 * filters, 3)
        branch = layers.conv(filters, 1)
        layers.predict(2 * filters, scale)
        if scale:
            layers.join(branch, filters // 2, stages[scale + 1])
    return str(layers)


def yolov3_tiny(classes: int, anchors: Anchors, side: int = 416) -> str:
    layers, stages = _Layers(classes, anchors, side), {}
    for filters in (16, 32, 64, 128, 256, 512):
        stages[filters] = layers.conv(filters, 3)
        layers.add("maxpool", size=2, stride=1 if filters == 512 else 2)
    layers.conv(1024, 3)
    branch = layers.conv(256, 1)
    layers.predict(512, scale=1)
    layers.join(branch, 128, stages[256])
    layers.predict(256, scale=0)
    return str(layers)


# By name: the function that writes the .cfg, and the number of anchors it needs.
LAYOUTS: dict[str, tuple[Callable[[int, Anchors, int], str], int]] = {
    "yolov3": (yolov3, 9),
    "yolov3-tiny": (yolov3_tiny, 6),
}
