import pytest

from detsan import DetsanError, Finding
from detsan.findings import Policy
from detsan.findings.policy import load_config


def test_the_longer_selector_wins():
    policy = Policy(select=("box-units", "mask"), ignore=("box", "mask-empty"))
    rules = ("box-units", "box-format", "mask-merged", "mask-empty", "image-range")
    assert [rule for rule in rules if policy.wants(rule)] == ["box-units", "mask-merged"]


def test_a_prefix_is_whole_words():
    with pytest.raises(DetsanError, match="no rule is named 'bo'"):
        Policy(ignore=("bo",))


def test_severity_can_be_changed():
    policy = Policy(severity={"box": "note", "box-units": "error"})
    findings = policy.apply([Finding("box-units", ""), Finding("box-format", "")])
    assert [finding.severity for finding in findings] == ["error", "note"]


def configure(folder, text, encoding="utf-8"):
    (folder / "pyproject.toml").write_text(text, encoding)
    (folder / "deep").mkdir(exist_ok=True)
    return load_config(folder / "deep")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_flags_override_the_file(tmp_path, encoding):
    config = configure(tmp_path, '[tool.detsan]\r\nignore = ["box"]\r\nbundles = false', encoding)
    assert not config.policy(ignore=["mask-empty,image"]).wants("box-units")
    assert not config.policy(ignore=["mask-empty,image"]).wants("image-range")
    assert config.policy(select=["box"]).wants("box-units")
    assert (config.choose("bundles", None, True), config.choose("bundles", True, True)) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.detsan]\nignores = []", "Did you mean ignore?"),
        ("[tool.detsan]\nignore = 'box'", "must be a list"),
        ("[tool.detsan]\nseverity = {box = 'fatal'}", "error, warning or note"),
        ("[tool.detsan", "not valid TOML"),
    ],
)
def test_an_invalid_table_gives_a_clear_error(tmp_path, text, message):
    with pytest.raises(DetsanError, match=message):
        configure(tmp_path, text).policy()


def test_an_invalid_file_without_detsan_is_ignored(tmp_path):
    assert configure(tmp_path, "[tool.other").values == {}
