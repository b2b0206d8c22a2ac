"""What a watched process writes to its journal reaches the report, and nowhere else."""

from scripts import run_script


def test_assumptions_are_replaced_by_key_and_merged_over_processes(tmp_path):
    source = """
        import os, pathlib
        from detsan.runtime.journal import Journal
        from detsan.runtime.shared_folder import SharedFolder

        for rank in range(2):
            journal = Journal(SharedFolder(pathlib.Path(os.environ["DETSAN_RUN"])))
            journal.assumption("boxes are xyxy", key="boxes")
            journal.assumption("3 classes", key="classes")
            journal.assumption("boxes are cxcywh", key="boxes")
    """
    outcome = run_script(tmp_path, source)
    assert outcome.report.summary["assumed"] == ["boxes are cxcywh", "3 classes"]
    assert outcome.err.endswith(
        ". Assumed: boxes are cxcywh; 3 classes. Not seen: no process imported torch\n"
    )
