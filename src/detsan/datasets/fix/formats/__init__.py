"""One editor per format. Each turns a request, such as "drop this object", into file edits."""

from detsan.datasets import Format
from detsan.datasets.fix.formats.coco.editor import CocoEditor
from detsan.datasets.fix.formats.editor import Editor
from detsan.datasets.fix.formats.masks import MaskEditor
from detsan.datasets.fix.formats.voc.editor import VocEditor
from detsan.datasets.fix.formats.yolo.editor import YoloEditor

__all__ = ["EDITORS", "Editor"]

EDITORS: dict[Format, type[Editor]] = {
    "coco": CocoEditor,
    "yolo": YoloEditor,
    "voc": VocEditor,
    "masks": MaskEditor,
}
