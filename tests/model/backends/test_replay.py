import pytest
import torch

from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.ops import FlatBatch

IDS = torch.tensor([2, 0], dtype=torch.int32)
BATCH = FlatBatch(IDS, IDS, IDS, IDS[None], wanted=torch.arange(2, dtype=torch.int32))
TABLE = torch.arange(12.0).view(3, 4)


def replayed(change):
    ops = open_backend("auto", 1)
    table = ops.prepare_linear([TABLE])

    def forward(batch):
        change(ops, x := ops.embed(table, batch.token_ids))
        return ops.take_rows(x, batch.wanted)

    return ops.compile(forward)(BATCH)


def test_the_back_ends_operations_are_replayed():
    result = replayed(lambda ops, x: (ops.scale(x, 8), ops.add(x, x)))
    assert torch.equal(result, TABLE[IDS] * 16)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.__imul__(8),
        torch.tanh,
        lambda x: x.__setitem__(0, 1),
        lambda x: x[1:],
        lambda x: x.T,
    ],
)
def test_a_torch_operation_that_a_replay_would_drop_raises(change):
    with pytest.raises(NotImplementedError, match="which the CPU cannot replay"):
        replayed(lambda ops, x: change(x))
