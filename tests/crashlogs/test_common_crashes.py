"""The most common crashes, in a traceback and as a pasted line."""

import pytest

import detsan

STATE_DICT = "RuntimeError: Error(s) in loading state_dict for Net:\n\t"
REDUCTION = "RuntimeError: Expected to have finished reduction in the prior iteration before"
TYPES = "Input type (torch.{}Tensor) and weight type (torch.{}Tensor) should be the same"
CHANNELS = "weight of size [8, {0}, 3, 3], expected input[2, {1}, 9, 9] to have {0} channels, but got {1} channels instead"  # noqa: E501


def first_finding(folder, log):
    (folder / "log").write_text(log)
    return next(iter(detsan.explain(folder / "log").findings), None)


@pytest.mark.parametrize("name", ["", "RuntimeError: "])
@pytest.mark.parametrize(
    ("message", "rule"),
    [
        (TYPES.format("cuda.Double", "cuda.Float"), "image-range"),
        (TYPES.format("cuda.Float", "cuda.Half"), "image-range"),
        (TYPES.format("Float", "cuda.Float"), "device-mismatch"),
        (TYPES.format("cuda.Float", "Float"), "device-mismatch"),
        ("Expected all tensors to be on the same device, but found two", "device-mismatch"),
        ("expected scalar type Double but found Float", "image-range"),
        (CHANNELS.format(3, 4), "image-range"),
        (CHANNELS.format(3, 640), "image-range"),
        (CHANNELS.format(256, 512), "model-config"),
        ("output with shape [1, 9, 9] doesn't match the broadcast shape [3, 9, 9]", "image-range"),
        ("'NoneType' object has no attribute 'shape'", "image-missing"),
        ("module 'numpy' has no attribute 'float'.", "library-bug"),
        ("`np.Inf` was removed in the NumPy 2.0 release. Use `np.inf` instead.", "library-bug"),
        ("module 'PIL.Image' has no attribute 'LINEAR'", "library-bug"),
        ("No module named 'torch._six'", "library-bug"),
        ("CUDA error: no kernel image is available for execution on the device", "library-bug"),
        ("broken data stream when reading image file", "image-unreadable"),
        ("Weights only load failed. This file can still be loaded", "checkpoint-mismatch"),
        ("size mismatch for a.bias: copying a param with shape [3]", "checkpoint-mismatch"),
        (
            "[enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 8 vs 4",
            "rank-divergence",
        ),
    ],
)
def test_a_pasted_message(tmp_path, name, message, rule):
    finding = first_finding(tmp_path, name + message)
    assert (finding.rule, finding.severity) == (rule, "error")


@pytest.mark.parametrize(
    "line", ["Training has finished.", "Hint: No module named 'torch._six' means a newer torch"]
)
def test_a_single_harmless_line(tmp_path, line):
    assert first_finding(tmp_path, line) is None


@pytest.mark.parametrize(
    ("details", "fix"),
    [
        ("size mismatch for class_embed.bias: copying a param with shape [92]", "num_classes"),
        ("size mismatch for stem.weight: copying a param with shape [8]", "same settings"),
        ('Unexpected key(s) in state_dict: "module.stem.weight".', 'removeprefix("module.")'),
        ('Missing key(s) in state_dict: "module.stem.weight".', "into model.module"),
        ('Unexpected key(s) in state_dict: "optimizer", "model".', 'checkpoint["model"]'),
        ('Missing key(s) in state_dict: "neck.weight".', "same architecture"),
    ],
)
def test_a_refused_checkpoint_gets_the_fix_for_its_keys(tmp_path, details, fix):
    finding = first_finding(tmp_path, STATE_DICT + details)
    assert finding.rule == "checkpoint-mismatch"
    assert fix in finding.help


@pytest.mark.parametrize(
    ("steps", "unused", "rule"),
    [
        (0, ["4 5", "4 5"], "parameter-unused"),
        (0, ["4 5"], "parameter-unused"),
        (50, ["4 5", "5"], "parameter-unused"),
        (0, ["4 5", "6 7"], "rank-divergence"),
        (50, ["4 5"], "rank-divergence"),
    ],
)
def test_an_unused_parameter_is_told_from_ranks_that_differ(tmp_path, steps, unused, rule):
    log = "loss: 1.5\n" * steps
    for rank, indices in enumerate(unused):
        log += f"[rank{rank}]: {REDUCTION}\n[rank{rank}]: Parameter indices which did not "
        log += f"receive grad for rank {rank}: {indices}\n"
    assert first_finding(tmp_path, log).rule == rule
