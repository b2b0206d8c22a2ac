"""Reads one YOLO label file into the table."""

from collections.abc import Iterator
from dataclasses import replace

from detsan.datasets import text
from detsan.datasets.builder import Builder, Record
from detsan.datasets.folders import name_of
from detsan.datasets.formats.yolo.config import Config
from detsan.datasets.formats.yolo.keypoints import check_keypoints
from detsan.datasets.formats.yolo.rows import parse_row
from detsan.findings import Finding, Location


def add_labels(builder: Builder, image: int, file: str, config: Config) -> list[Finding]:
    """Add an image's objects. Return what Ultralytics refuses in the file, once for each rule."""
    entry, before = builder.images[image], len(builder.records)
    source = entry.source = builder.add_source(file)
    try:
        content = builder.read_text(file)
    except text.UnreadableFileError as error:
        builder.report_syntax(error.cause, f"{name_of(file)} {error.problem}", file, image=image)
        entry.damaged = True
        return []
    lines, shape = text.numbered_lines(content), config.keypoint_shape
    refused = list(_comments(content)) if config.for_ultralytics else []
    for position, (line, written) in enumerate(lines):
        try:
            category, box, polygon, keypoints = parse_row(written, config.keypoints)
        except text.InvalidRecordError as error:
            builder.report_syntax(error.cause, error.message, file, line=line, image=image)
            continue
        record = Record(image, box, category, source, position, line, segmentation=polygon)
        builder.records.append(record)
        if shape and (finding := check_keypoints(keypoints, shape)):
            refused.append((line, finding))
    entry.damaged = bool(lines) and len(builder.records) == before
    firsts = {finding.rule: (line, finding) for line, finding in reversed(refused)}
    return [
        replace(f, location=Location(str(builder.root / file), n), samples=(builder.sample(image),))
        for n, f in firsts.values()
    ]


def _comments(content: str) -> Iterator[tuple[int, Finding]]:
    before, mark, after = content.partition("#")
    if mark:
        comment = text.quoted(mark + after.partition("\n")[0])
        yield (
            before.count("\n") + 1,
            Finding("annotation-comment", f"a file has the comment {comment}"),
        )
