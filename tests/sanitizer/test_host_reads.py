"""Deferred checking must not stall a GPU. Without one, that is shown on tensors with no values."""

import kit
import pytest
import torch
from operator_cases import CASES
from scripts import watch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from detsan.findings import Policy
from detsan.sanitizer.checks.operators import table
from detsan.sanitizer.checks.operators.guard import Guard
from detsan.sanitizer.checks.operators.op_call import OpCall, Sink
from detsan.sanitizer.engine.engine import Engine
from detsan.sanitizer.engine.reporter import Reporter
from detsan.sanitizer.internals import Kernels, modes
from detsan.sanitizer.recording import stacks
from detsan.sanitizer.runtime.settings import Settings

ROWS = table.ATEN | table.TORCHVISION
READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}


def launches_of(name):
    """The guarded calls that one case makes."""
    call, good, *_ = CASES[name]
    seen, kernels = [], Kernels()
    for row in ROWS:
        kernels.before(row, lambda args, kwargs, row=row: seen.append((row, args, kwargs)) or args)
    try:
        call(good)
    finally:
        kernels.close()
    return seen


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CASES)
def test_a_deferred_check_reads_no_value_and_an_eager_one_does(name):
    def fail(error):
        raise error

    def check(mode, row, inputs):
        engine = Engine(Settings(checks=mode), Reporter(Policy()))
        engine.own_failure = fail
        Guard(engine, fail).check(row, ROWS[row], *inputs)

    row, *inputs = launches_of(name)[0]
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs)
    with Operators() as operators:
        check("auto", row, inputs)
    assert operators.names & {"clone", "aminmax"}
    assert not operators.names & {"_to_copy", "_local_scalar_dense", "nonzero", "equal"}
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        check("eager", row, inputs)


def test_a_check_defers_on_a_fake_cuda_device():
    deferred = []
    with FakeTensorMode():
        values = torch.empty(3, 4, device="cuda")
        index = torch.empty(2, dtype=torch.long, device="cuda")
        sink = Sink(
            pytest.fail, lambda t: t.is_cuda, lambda _, t, __: deferred.extend(t.aminmax()) or t + 0
        )
        op = OpCall("aten::index_select", (values, 0, index), {}, sink)
        table.along_axis(op)
    assert [bound.device.type for bound in deferred] == ["cuda", "cuda"]
    assert op.args[2] is not index


class OurReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = stacks.capture()[1][0].co_filename
        self.count += "/detsan/" in caller and getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


def test_a_whole_step_takes_three_reads(monkeypatch):
    monkeypatch.setattr(modes, "_is_the_scripts", lambda mode: False)  # so that it sees our work
    model, reads = kit.mask_rcnn().train(), OurReads()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        for step, (images, targets) in enumerate(kit.loader(kit.Blocks(12))):
            reads.count *= step > 2
            with reads:
                loss = sum(model(images, targets).values())
            # Through the tensor's method, a function mode would be switched off meanwhile.
            with reads:
                torch.autograd.backward(loss)
                optimizer.step()
            optimizer.zero_grad()

    assert not watch(train, checks="deferred")
    assert reads.count == 3 * 4
