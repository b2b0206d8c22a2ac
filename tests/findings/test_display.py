from detsan import Finding, Report
from detsan.findings import Location, Sample

MARKUP = '<img src=x onerror="alert(1)">'


def test_users_text_stays_text():
    finding = Finding(
        "box-units",
        MARKUP,
        location=Location(MARKUP, 1),
        origin=Location(MARKUP),
        samples=(Sample(MARKUP, 0, MARKUP),),
        notes=(MARKUP,),
    )
    summary = {"classes": {MARKUP: {"box_ap": 0.5}}, "not_seen": [MARKUP]}
    for shown in finding._repr_html_(), Report([finding], summary, page=MARKUP)._repr_html_():
        assert "<img" not in shown
        assert "&lt;img src=x" in shown


def test_a_long_report_stays_compact():
    shown = Report([Finding("box-units", f"number {n}") for n in range(1000)])._repr_html_()
    assert (shown.count("<details"), shown.count("<details open")) == (20, 2)
    assert "and 980 more" in shown


def test_a_report_of_evaluate_has_the_figures_of_each_class():
    classes = {"cat": {"box_ap": 0.25, "objects": 1200}, "dog": {"box_ap": None, "objects": 0}}
    shown = Report(summary={"box_ap": 0.125, "classes": classes})._repr_html_()
    assert all(text in shown for text in ("no findings", "0.125", ">0.250<", ">1,200<", "dog"))
