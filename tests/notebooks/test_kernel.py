"""Runs the example notebook in a real kernel, and then more cells in the same one."""

import shutil

import pytest

pytestmark = pytest.mark.slow

# These have no image files, so no cell waits for a trace.
TENSORS = """
def tensors(count=8, scale=1.0):
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    return [(torch.rand(3, SIDE, SIDE) * scale, target) for _ in range(count)]

@torch.no_grad()
def validate(model, data):
    model.eval()
    for images, _ in batches(data):
        model(images)
"""


@pytest.fixture(autouse=True)
def _anew(kernel, example):
    assert not kernel.run(f"%reload_ext detsan\n{TENSORS}").traceback


def test_cells_that_do_not_train_show_nothing(example):
    assert [cell.outputs for cell in example[:3]] == [[], [], []]


def test_an_error_shows_its_finding_with_its_cell_and_picture_and_no_traceback(example):
    cell = example[3]
    assert "error[label-out-of-range] label 2 is not a class" in cell.words
    assert "Cell In[3]:" in cell.words
    assert "loss = sum(model(images, targets).values())" in cell.words
    assert '<img src="data:image/png' in cell.displays[0]
    assert cell.traceback.startswith("SanitizerError: error[label-out-of-range]")
    assert len(cell.traceback.splitlines()) == 1
    assert "label-out-of-range" not in cell.printed


def test_the_trace_names_the_cell_of_the_flip_and_passes_the_fixed_one(example):
    faulty, fixed = example[4:6]
    assert "the image was flipped, and its boxes were not Cell In[5]:" in faulty.words
    assert "<img" in faulty.displays[0]
    assert "detsan: no findings ; watched 48 training steps and 192 samples data ok" in fixed.words
    assert (faulty.traceback, fixed.traceback) == ("", "")


def test_the_page_is_of_the_latest_training_and_its_validation(example):
    trained, validated = example[5:7]
    assert "from step 12" in trained.page
    assert "No validation batch was seen" in trained.page
    assert "from step 12" in validated.page
    assert validated.page.count('class="input"') == 16
    assert "metric ok your AP of" in validated.words


def test_a_report_of_check_has_pictures_and_prints_nothing(example):
    (output,) = example[7].outputs
    assert "warning[box-outside-image]" in example[7].words
    assert "images 60 objects 120" in example[7].words
    assert output["data"]["text/html"].count("<img") == 1


def test_a_load_is_judged_in_its_own_cell(kernel):
    kernel.run("net = tiny_detector(3)")
    saved = '{f"module.{key}": value for key, value in tiny_detector(3).state_dict().items()}'
    cell = kernel.run(f"%%time\nstate = {saved}\n_ = net.load_state_dict(state, strict=False)")
    assert "warning[weights-not-loaded]" in cell.words
    assert f"Cell In[{cell.number}]:3" in cell.words
    assert "_ = net.load_state_dict(state, strict=False)" in cell.words
    assert kernel.run("1 + 1").displays == []
    assert kernel.run("report = %detsan\nprint(report.findings[0].rule)").printed == (
        "weights-not-loaded\n"
    )


def test_a_validation_is_compared_with_the_latest_training(kernel):
    kernel.run("net = tiny_detector(3); train(net, batches(tensors(16, 0.1), True), 1)")
    kernel.run("net = tiny_detector(3); train(net, batches(tensors(16), True), 1)")
    assert "no findings" in kernel.run("validate(net, tensors(16))").words
    faulty = kernel.run("validate(net, tensors(16, 1 / 255))")
    assert "warning[preprocessing-mismatch]" in faulty.words
    assert "repeats of preprocessing-mismatch" in kernel.run("validate(net, tensors(4))").words
    assert (
        "since no training was watched" in kernel.run("validate(net, tensors(16, 1 / 255))").words
    )


def test_a_cell_that_runs_again_reports_again_and_an_error_ends_with_its_cell(kernel):
    faulty = "train(tiny_detector(1), batches(tensors()), 1)"
    for _ in range(2):
        assert "detsan: 1 error" in kernel.run(faulty).words
    valid = kernel.run("train(tiny_detector(2), batches(tensors()), 1)")
    assert "no findings ; watched 2 training steps and 8 samples" in valid.words


def test_a_cell_that_runs_again_still_knows_the_optimizer_of_an_earlier_one(kernel):
    kernel.run("net = nn.Linear(2, 1); optimizer = torch.optim.SGD(net.parameters(), 0.1)")
    loop = "for x in DataLoader(torch.rand(12, 2)): optimizer.zero_grad(); net(x).sum().backward()"
    for _ in range(2):
        assert "warning[optimizer-not-stepped]" in kernel.run(loop).words


def test_cells_report_if_the_extension_was_loaded_outside_a_cell(kernel):
    kernel.run_silently("%reload_ext detsan")
    assert "0 training steps and 8 samples" in kernel.run("_ = list(batches(tensors()))").words
    assert kernel.run("1").displays == []


def test_a_step_by_hand_waits_for_no_trace_and_a_page_is_shown_once(kernel):
    kernel.run("net = tiny_detector(3); loader = iter(batches(Shapes('train'))); _ = next(loader)")
    step = kernel.run("sum(net(*next(loader)).values()).backward()")
    assert "no findings ; watched 1 training step and 4 samples What the model sees" in step.words
    assert kernel.run("torch.zeros(3)[torch.tensor([5])]").page is None


@pytest.mark.parametrize(
    ("above", "prefix"), [("%%capture\nx = 1", ""), ("x = 1\ny = 2", "%time ")]
)
def test_a_finding_under_a_magic_has_its_line_and_its_help(kernel, above, prefix):
    cell = kernel.run(f"{above}\n{prefix}torch.zeros(3)[torch.tensor([5])]")
    assert f"Cell In[{cell.number}]:3" in cell.words
    assert "help: Find where the index is computed" in cell.words


def test_a_block_has_its_own_options_and_report_under_the_extension(kernel):
    kernel.run(
        "net = tiny_detector(3); _ = net.load_state_dict({'x': torch.ones(1)}, strict=False)"
    )
    cell = kernel.run("""
with detsan.sanitize(on_error="report", html="block.html") as report:
    torch.zeros(3)[torch.tensor([5])]
    validate(net, tensors(4))
print([finding.rule for finding in report.findings], report.summary["samples"])
""")
    assert "['index-out-of-bounds'] 4" in cell.printed
    assert (cell.traceback, cell.words.count("detsan: 1 error")) == ("", 1)
    assert "before watching began" not in cell.words
    assert "index-out-of-bounds" in (kernel.folder / "block.html").read_text()
    failed = kernel.run("with detsan.sanitize():\n    nn.Linear(2, 2)(torch.ones(3))")
    assert failed.words.count("detsan: 1 error") == 1
    assert "SanitizerError" in kernel.run("torch.zeros(3)[torch.tensor([5])]").traceback


def test_a_typo_keeps_its_traceback_and_is_no_finding(kernel):
    cell = kernel.run("{'a': 1}['b']")
    assert (cell.displays, "Traceback" in cell.traceback) == ([], True)


def test_an_exception_in_a_worker_shows_its_cause_and_the_users_lines(kernel):
    cell = kernel.run("""
class Missing(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return to_tensor(Image.open(f"shapes/train/{'<b>$x$' if index == 3 else index}.png"))

for batch in DataLoader(Missing(), 1, num_workers=1):
    pass
""")
    assert "error[image-missing]" in cell.words
    assert "Missing[3]" in cell.words
    assert "<b>$x$" in cell.words
    assert "<b>$x$" not in "".join(cell.displays)
    assert "FileNotFoundError" in cell.traceback
    assert len(cell.traceback.splitlines()) < 10
    assert len(kernel.run("%tb").traceback.splitlines()) > 20


def test_options_apply_to_the_next_cells(kernel):
    assert "no option --ignor3" in kernel.run("%detsan --ignor3 box").traceback
    assert kernel.run("%detsan --on-error").traceback.startswith("DetsanError: argument --on-error")
    kernel.run("%detsan --on-error report --no-bundles")
    cell = kernel.run("print(torch.zeros(3)[torch.tensor([5])])")
    assert ("error[index-out-of-bounds]" in cell.words, cell.traceback) == (True, "")


def test_a_block_displays_the_same_without_the_extension(kernel):
    kernel.run("%unload_ext detsan")
    assert kernel.run("train(tiny_detector(2), batches(tensors()), 1)").outputs == []
    cell = kernel.run("with detsan.sanitize():\n    train(tiny_detector(1), batches(tensors()), 1)")
    assert "error[label-out-of-range]" in cell.words
    assert len(cell.traceback.splitlines()) == 1
    assert 'class="input"' in cell.page


def test_a_command_of_ours_is_not_taken_for_the_users_code(kernel):
    kernel.run("""
content = json.loads(Path("shapes/val.json").read_text())
content["annotations"] = [each | {"category_id": 9} for each in content["annotations"]]
Path("other.json").write_text(json.dumps(content))
""")
    files = kernel.run('detsan.check("other.json", images="none")')
    assert (len(files.displays), "label-out-of-range" in files.words) == (1, True)
    samples = kernel.run('detsan.check(Shapes("train"), num_classes=2, draws=1)')
    assert (len(samples.displays), "<img" in samples.displays[0]) == (1, True)
    assert "label-out-of-range" in kernel.run('Path("other.json").read_text();').words


def test_the_cache_may_be_cleared_between_two_cells(kernel):
    shutil.rmtree(kernel.run("import os; print(os.environ['XDG_CACHE_HOME'])").printed.strip())
    cell = kernel.run("train(tiny_detector(2), batches(tensors()), 1)")
    assert ("no findings" in cell.words, cell.printed, cell.traceback) == (True, "", "")
