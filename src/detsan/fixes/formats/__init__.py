"""One editor a format. Each turns a wish, such as "drop this object", into edits of its files."""

from detsan.datasets import Format
from detsan.fixes.formats.coco import CocoEditor
from detsan.fixes.formats.editor import Editor
from detsan.fixes.formats.masks import MaskEditor
from detsan.fixes.formats.voc import VocEditor
from detsan.fixes.formats.yolo import YoloEditor

__all__ = ["EDITORS", "Editor"]

EDITORS: dict[Format, type[Editor]] = {
    "coco": CocoEditor,
    "yolo": YoloEditor,
    "voc": VocEditor,
    "masks": MaskEditor,
}
