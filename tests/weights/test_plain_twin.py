"""Random sequences of torch operations must leave a pooled model equal to a plain twin."""

import copy
import io
import os
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import hotseat
from tests.support.modules import LoraLinear, build_mlp, get_model_bytes, has_equal_state, nn, run_forward, torch

WIDTH, DEPTH = 64, 6
MODEL_BYTES = get_model_bytes(build_mlp(WIDTH, DEPTH))


def get_linear(model, index):
    return getattr(model[index], "base", model[index])


def share_with_process(model):
    """Multiprocessing's pickler moves every storage to shared memory."""
    pickle.loads(ForkingPickler.dumps(model))


def edit_in_forked_child(model):
    is_shared = any(tensor.is_shared() for tensor in model.state_dict().values())
    if hasattr(os, "fork") and not is_shared:  # a child's edit of shared memory is meant to be visible
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            try:
                for parameter in model.parameters():
                    parameter.data.zero_()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)


def save_and_load(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    get_linear(model, 0).bias.add_(1)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def resize_buffer(model, index):
    if model.history.is_shared():  # torch cannot resize shared memory
        model.history = model.history.clone()
    model.history.resize_(1 + 5 * index).fill_(index)


def set_attribute(name, build_value):
    return lambda model, i, j: setattr(get_linear(model, i), name, build_value(get_linear(model, j)))


OPERATIONS = {
    "edit in place": lambda model, i, j: get_linear(model, i).weight.mul_(0.5 + j / 4),
    "edit through data": lambda model, i, j: get_linear(model, i).bias.data[j].add_(1),
    "edit through a view": lambda model, i, j: get_linear(model, i).weight.T[j].neg_(),
    "edit through numpy": lambda model, i, j: get_linear(model, i).bias.detach().numpy().fill(j),
    "copy between layers": lambda model, i, j: get_linear(model, i).bias.copy_(get_linear(model, j).bias * 2),
    "replace data": lambda model, i, j: setattr(get_linear(model, i).bias, "data", get_linear(model, j).bias + 1),
    "alias data": lambda model, i, j: setattr(get_linear(model, i).bias, "data", get_linear(model, j).bias.data),
    "alias detached": lambda model, i, j: setattr(
        get_linear(model, i).weight, "data", get_linear(model, j).weight.detach()
    ),
    "replace parameter": set_attribute("weight", lambda source: nn.Parameter(source.weight * 0.9)),
    "tie": set_attribute("weight", lambda source: source.weight),
    "tie transposed": set_attribute("weight", lambda source: nn.Parameter(source.weight.data.T)),
    "add LoRA": lambda model, i, j: model.__setitem__(i, LoraLinear(get_linear(model, i))),
    "reorder": lambda model, i, j: model.insert(j, model.pop(i)),
    "resize": lambda model, i, j: resize_buffer(model, i),
    "share one storage": lambda model, i, j: get_linear(model, i).weight.share_memory_(),
    "pickle for a process": lambda model, i, j: share_with_process(model),
    "fork": lambda model, i, j: edit_in_forked_child(model),
    "save and load": lambda model, i, j: save_and_load(model),
    "load a pickled copy": lambda model, i, j: model.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict()),
    "load a deep copy": lambda model, i, j: model.load_state_dict(copy.deepcopy(model).state_dict()),
    "cast and back": lambda model, i, j: model[i].half().float(),
}
operation_calls = st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, DEPTH - 1), st.integers(0, DEPTH - 1))


class TwinStateMachine(RuleBasedStateMachine):
    budget_bytes = 2 * MODEL_BYTES
    pool = None

    @initialize()
    def create_pool(self):
        self.model, self.twin = build_mlp(WIDTH, DEPTH), build_mlp(WIDTH, DEPTH)
        for model in (self.model, self.twin):
            model.register_buffer("history", torch.zeros(2))
        self.backups = []
        self.pool = hotseat.Pool(self.budget_bytes, device="cpu")
        self.pool.add("model", self.model)

    def apply_operation(self, name, i, j):
        with torch.no_grad():
            OPERATIONS[name](self.model, i, j)
            OPERATIONS[name](self.twin, i, j)

    @rule(calls=st.lists(operation_calls, max_size=4))
    def run_lease(self, calls):
        with self.pool.use("model"):
            for call in calls:
                self.apply_operation(*call)
                assert torch.equal(*(run_forward(model, "cpu", (2, WIDTH)) for model in (self.model, self.twin)))
            assert has_equal_state(self.model, self.twin)

    @rule(share=st.sampled_from([0.6, 0.8, 1]))
    def evict_model(self, share):
        with self.pool.reserve(memory=int(share * self.budget_bytes)):
            assert has_equal_state(self.model, self.twin)

    @rule(call=operation_calls)
    def operate_while_offloaded(self, call):
        with self.pool.reserve(memory="all"):
            self.apply_operation(*call)

    @rule(share=st.sampled_from([0.8, 1]))
    def back_up_while_offloaded(self, share):
        with self.pool.reserve(memory=int(share * self.budget_bytes)):
            backup = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
            self.backups.append((backup, copy.deepcopy(self.twin.state_dict())))
        self.run_lease([])

    def teardown(self):
        if self.pool:
            self.pool.close()
            assert has_equal_state(self.model, self.twin)
            for backup, expected in self.backups:
                assert all(torch.equal(backup[name], expected[name]) for name in expected)


TestResidentTwin = pytest.mark.filterwarnings("ignore:.*TypedStorage")(TwinStateMachine.TestCase)
TestResidentTwin.settings = settings(
    max_examples=int(os.environ.get("HOTSEAT_TWIN_EXAMPLES", "20")),
    stateful_step_count=12,
    deadline=None,
    derandomize=True,
    database=None,
)


class StreamedTwinStateMachine(TwinStateMachine):
    budget_bytes = int(0.9 * MODEL_BYTES)


TestStreamedTwin = StreamedTwinStateMachine.TestCase
TestStreamedTwin.settings = TestResidentTwin.settings
