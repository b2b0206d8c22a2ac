"""One editor per format. Each turns a request, such as "drop this object", into file edits."""

from detsan.datasets import Format
from detsan.fixes.formats.coco.editor import CocoEditor
from detsan.fixes.formats.editor import Editor
from detsan.fixes.formats.masks import MaskEditor
from detsan.fixes.formats.voc.editor import VocEditor
from detsan.fixes.formats.yolo.editor import YoloEditor

__all__ = ["EDITORS", "Editor"]

EDITORS: dict[Format, type[Editor]] = {
    "coco": CocoEditor,
    "yolo": YoloEditor,
    "voc": VocEditor,
    "masks": MaskEditor,
}
