"""Reading and generating .cfg files: sections of key=value lines, one per layer after [net]."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from detsan.errors import DetsanError
from detsan.findings import Finding, Location

Number = TypeVar("Number", int, float)

_FULL_NAMES = {"conv": "convolutional", "max": "maxpool", "network": "net"}  # Darknet takes both

Anchors = Sequence[tuple[float, float]]  # widths and heights, smallest first

_DARKNET_53 = ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))  # filters, and residual blocks


class DarknetFileError(DetsanError):
    """An invalid .cfg or .weights file. Each finding points to a line of the .cfg."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = findings


@dataclass
class Section:
    kind: str
    values: dict[str, str] = field(default_factory=dict)
    file: str = ""
    line: int = 0
    lines: dict[str, int] = field(default_factory=dict)  # the line number of each key

    def location(self, key: str | None = None) -> Location:
        return Location(self.file, self.lines.get(key or "", self.line))

    def fault(self, key: str | None, message: str, remedy: str = "") -> DarknetFileError:
        remedy = remedy or "Compare the section with Darknet's yolov3.cfg."
        why = "Darknet would stop here, or silently build a different network."
        finding = Finding(
            "model-config", message, why=why, help=remedy, location=self.location(key)
        )
        return DarknetFileError(finding)

    def numbers(self, key: str, kind: Callable[[str], Number]) -> list[Number]:
        if key not in self.values:
            raise self.fault(None, f"[{self.kind}] has no {key}")
        try:
            return [kind(word) for word in self.values[key].split(",") if word.strip()]
        except ValueError:
            raise self.fault(key, f"{key}={self.values[key]} is not a list of numbers") from None

    def number(
        self, key: str, kind: Callable[[str], Number], default: Number | None = None
    ) -> Number:
        if key not in self.values and default is not None:
            return default
        numbers = self.numbers(key, kind)
        if len(numbers) != 1:
            raise self.fault(key, f"{key} must be one number")
        return numbers[0]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, int, default)
        if value < 1:
            raise self.fault(key, f"{key} must be 1 or more, not {value}")
        return value


def parse(text: str, file: str) -> list[Section]:
    """Parse a .cfg, which must have [net] first and then at least one layer."""
    sections: list[Section] = []
    for number, whole in enumerate(text.splitlines(), 1):
        line = whole.partition("#")[0].partition(";")[0].strip()
        key, equals, value = (part.strip() for part in line.lower().partition("="))
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip().lower()
            sections.append(Section(_FULL_NAMES.get(kind, kind), file=file, line=number))
        elif equals and sections:
            if key not in sections[-1].values:  # Darknet also uses the first value
                sections[-1].values[key], sections[-1].lines[key] = value, number
        elif line:
            outside = Section("", file=file, line=number)
            raise outside.fault(
                None, f"{line[:40]!r} is neither a [section] nor a key=value in one"
            )
    if len(sections) < 2 or sections[0].kind != "net":
        start = Section("", file=file, line=1)
        raise start.fault(None, "a Darknet .cfg must start with [net], followed by layers")
    return sections


def render(sections: Iterable[Section]) -> str:
    blocks = (
        [f"[{section.kind}]", *(f"{key}={value}" for key, value in section.values.items())]
        for section in sections
    )
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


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
