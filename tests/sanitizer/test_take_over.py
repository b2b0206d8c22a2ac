"""A session that goes on from another has fresh checks, and still knows the weights."""

import torch
from scripts import only
from torch import nn

from detsan.sanitizer.runtime.settings import Settings
from detsan.sanitizer.session import Session


def in_turn(*actions):
    sessions = []
    try:
        for action in actions:
            session = Session(Settings(bundles=False))
            if sessions:
                session.engine.take_over(sessions[-1].engine)
            sessions.append(session)
            session.start()
            action()
            session.finish()
        return [session.report for session in sessions], session.engine.process_totals()
    finally:
        sessions[-1].close()


def test_each_counts_its_own_steps():
    model, backward = nn.Linear(2, 1), torch.autograd.backward
    reports, totals = in_turn(*[lambda: model(torch.ones(2)).backward()] * 3)
    assert [report.summary["steps"] for report in reports] == [1, 1, 1]
    assert totals.steps == 3
    assert torch.autograd.backward is backward


def test_a_part_that_an_earlier_load_left_random_is_reported_where_it_predicts():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)).eval()
    saved = {key: value + 1 for key, value in model.state_dict().items() if key.startswith("0")}
    predict = torch.no_grad()(lambda: model(torch.ones(8)))
    reports, _ = in_turn(lambda: model.load_state_dict(saved, strict=False), predict, predict)
    only(reports[1].findings, "weights-not-loaded", "warning")
    assert reports[0].findings == reports[2].findings == []
