"""Corrects the settings of a data.yaml that Ultralytics refuses. No class changes its id."""

import json
from collections.abc import Iterator

import yaml

from detsan.datasets import Dataset
from detsan.datasets.fix.edits import Splice
from detsan.datasets.formats.yolo.config_rules import standard_key

_MAX_UNUSED_IDS = 1000  # each becomes an output of the model


def correct_setting(
    file: str, text: str, cause: str, key: str, dataset: Dataset
) -> Iterator[tuple[str, list[Splice]]]:
    """Yield the action and the edits for one finding, if the right value is clear."""
    root = yaml.compose(text.expandtabs(1), yaml.BaseLoader)
    entries = root.value if isinstance(root, yaml.MappingNode) else []
    nodes = [pair for pair in entries if str(pair[0].value).strip().lower() == key.lower()]
    if len(nodes) != 1:
        return
    key_node, value = nodes[0]

    def replacing(node: yaml.Node, written: str) -> list[Splice]:
        start, end = _span(node)
        return [Splice(file, start, end, written if end > start else f" {written}")]

    ids = dataset.category_ids
    # With an undeclared class, the list of names may be what is wrong.
    are_all_declared = bool((dataset.objects.label >= 0).all()) and not any(
        finding.rule == "annotation-syntax" for finding in dataset.findings
    )
    if cause == "misspelled-key":
        yield "rename a setting", replacing(key_node, standard_key(key))
    elif cause == "names-as-text" and ids:
        names = json.dumps(dataset.class_names, ensure_ascii=False)
        yield "write the class names into the config", replacing(value, names)
    elif cause == "wrong-nc" and ids and are_all_declared and isinstance(value, yaml.ScalarNode):
        yield "set nc to the number of names", replacing(value, str(len(ids)))
    elif cause == "gap-in-ids" and are_all_declared and ids[-1] - len(ids) < _MAX_UNUSED_IDS:
        yield "name the unused class ids", list(_unused_names(file, value, ids))


def _unused_names(file: str, names: yaml.Node, ids: tuple[int, ...]) -> Iterator[Splice]:
    """Insert a name for each missing id, before the next id that has one."""
    previous = dict(zip(ids, (-1, *ids), strict=False))
    for key, _ in names.value if isinstance(names, yaml.MappingNode) else ():
        start, number = _span(key)[0], int(key.value)
        ending = ", " if getattr(names, "flow_style", False) else "\n" + " " * key.start_mark.column
        unused = range(previous.pop(number, number) + 1, number)
        yield Splice(file, start, start, "".join(f"{n}: unused_{n}{ending}" for n in unused))


def _span(node: yaml.Node) -> tuple[int, int]:
    return node.start_mark.index, node.end_mark.index
