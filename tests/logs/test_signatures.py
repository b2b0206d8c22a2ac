"""Each kind of message, with the numbers and frames that change its reading."""

import time

import pytest

import detsan
from detsan.findings import RULES
from detsan.logs.signatures import SIGNATURES, Role, recognise

KERNEL = '/src/cuda/IndexKernel.cu:{}: block: [0,0,0] Assertion `0 <= i && "index out of bounds"`'
LATE = "RuntimeError: CUDA error: device-side assert triggered"
PAST = "IndexError: index {} is out of bounds for dimension 2 with size {}"
RANGE = "ValueError: Expected x_max for bbox (0.1, 0.2) to be in the range [0.0, 1.0], got {}."
SIZES = "SizeMismatchError: Mismatched image shape for image a.jpg, got ({}), expect (640, 480)."
JOINED = "RuntimeError: Sizes of tensors must match except in dimension 1. Expected size 14 but got"
CHANNELS = (
    "RuntimeError: The size of tensor a (2) must match the size of tensor b (3) "
    "at non-singleton dimension 0"
)


def traceback(error, function="step", source="go()"):
    frame = f'  File "fit.py", line 7, in {function}\n    {source}'
    return f"Traceback (most recent call last):\n{frame}\n{error}\n"


def losses(*values):
    return "".join(f"iter {step} loss: {value}\n" for step, value in enumerate(values))


CASES = [
    (traceback(PAST.format(13, 13), "build_targets"), "box-center-on-edge"),
    (traceback(PAST.format(4100, 13), "build_targets"), "box-units"),
    (traceback(PAST.format(22, 20), "build_targets"), "label-out-of-range"),
    (traceback(PAST.format(13, 13)), "index-out-of-bounds"),
    (KERNEL.format(142) + "\n" + traceback(LATE, source="self.fg_bg_sampler(x)"), "library-bug"),
    (KERNEL.format(93) + "\n" + traceback(LATE, source="fg_bg_sampler(x)"), "index-out-of-bounds"),
    (traceback(LATE) + "Loss.cu:9: Assertion `input >= 0. && input <= 1.`", "non-finite-value"),
    (traceback("RuntimeError: illegal memory access", "maskrcnn_loss"), "target-count-mismatch"),
    (traceback("RuntimeError: illegal memory access"), "roi-batch-index"),
    (traceback(RANGE.format(1.0004)), "box-outside-image"),
    (traceback(RANGE.format(1.6)), "box-format"),
    (traceback(RANGE.format(412.0)), "box-units"),
    (traceback(SIZES.format("480, 640")), "image-orientation"),
    (traceback(SIZES.format("320, 240")), "image-size-mismatch"),
    (traceback(f"{JOINED} size 0"), "annotation-mixed"),
    (traceback(f"{JOINED} size 13"), "model-config"),
    (traceback(f"{JOINED} size 7"), "uncaught-exception"),
    (traceback(CHANNELS, "parallel_apply"), "data-parallel-scatter"),
    (traceback(CHANNELS, "normalize"), "image-range"),
    (traceback(CHANNELS), "uncaught-exception"),
    (traceback("FileNotFoundError: [Errno 2] No such file: 'a/1.PNG'"), "image-missing"),
    (traceback("FileNotFoundError: [Errno 2] No such file: 'a.yaml'"), "uncaught-exception"),
    (traceback("IndexError: list index out of range", "frPyObjects"), "polygon-degenerate"),
    (traceback("IndexError: list index out of range"), "uncaught-exception"),
    (traceback("torch.OutOfMemoryError: CUDA out of memory. Tried", "box_iou"), "image-crowded"),
    (traceback("torch.OutOfMemoryError: CUDA out of memory. Tried"), "out-of-memory"),
    (traceback("KeyError: 'info'"), "library-bug"),
    (traceback("KeyError: 'iscrowd'"), "annotation-missing"),
    (traceback("KeyError: 'colour'"), "uncaught-exception"),
    (traceback("RuntimeError: received 0 items of ancdata"), "loader-resources"),
    (traceback("RuntimeError: operator torchvision::nms does not exist"), "library-bug"),
    (
        traceback("AssertionError", source="assert (boxes1[:, 2:] >= boxes1[:, :2]).all()"),
        "non-finite-value",
    ),
    (losses(2.1, 30, 4e4) + "Loss is nan, stopping training", "loss-diverged"),
    (losses(8e4, 7e4) + "Loss is nan, stopping training", "frozen-norm-untrained"),
    (losses(2.1, 1.7) + "Loss is nan, stopping training", "non-finite-value"),
    (losses(2.1, 1.7, "nan", "nan", "nan"), "non-finite-value"),
    (losses(2.1, "nan", "nan", "nan", 1.7, "inf", 1.5), None),
    ("best loss: inf\nloss_scale: 65536 grad_norm: inf\n" * 5, None),
    ("[rank0]:[E] Watchdog caught collective operation timeout: WorkNCCL(", "rank-divergence"),
    ("(AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = -1.000", "annotation-missing"),
    ("(AP) @[ IoU=0.50:0.95 | area= small | maxDets=100 ] = -1.000", None),
    (traceback("KeyboardInterrupt"), None),
]


@pytest.mark.parametrize(("log", "rule"), CASES, ids=range(len(CASES)))
def test_the_likeliest_cause(tmp_path, log, rule):
    (tmp_path / "log").write_text(log)
    findings = detsan.explain(tmp_path / "log").findings
    assert (findings[0].rule if findings else None) == rule


def test_every_signature_has_a_cause_that_always_holds():
    for signature in SIGNATURES:
        if signature.role is not Role.NOISE:
            last = signature.causes[-1]
            assert (last.given, last.when, last.loss) == ((), None, None)
            assert all(cause.rule in RULES for cause in signature.causes)


def test_no_signature_hides_another():
    for signature in SIGNATURES:
        for wording in signature.wordings:
            holes = dict.fromkeys(["index", "size", "value", "a", "b", "c", "d"], 5)
            line = wording.template.format(*range(9), **holes)
            assert recognise(line)[0] is signature, line


def test_a_line_of_near_matches_takes_no_long_time():
    start = time.process_time()
    for signature in SIGNATURES:
        for wording in signature.wordings:
            wording.numbers_in((wording.template[:-1] + "1" * 50) * 500)
    assert time.process_time() - start < 5
