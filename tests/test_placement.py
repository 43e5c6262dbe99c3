"""The simulated device refuses what CUDA refuses; on it, training does not wait for the host."""

import pytest
import torch
from simulated_cuda import simulated_cuda
from torch import nn

from causalnb.core.training import train

FAULTS = {
    "a mask made on the host": lambda x: x * torch.ones(3),
    "a network left behind": lambda x: nn.Linear(3, 1)(x),
    "an input left behind": lambda x: nn.Linear(3, 1).cuda()(torch.ones(3)),
    "a list of both": lambda x: torch.cat([x, torch.ones(3)]),
    "an index into the host": lambda x: torch.ones(3)[x.long()],
    "an array": lambda x: (x + 1)[:2].numpy(),
    "a generator on the host": lambda x: x.normal_(generator=torch.Generator()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_misplaced_tensor_fails_on_the_simulated_device_only(fault):
    with simulated_cuda(), pytest.raises((RuntimeError, TypeError), match="cpu|cuda"):
        FAULTS[fault](torch.ones(3, device="cuda"))
    if "input" not in fault:
        FAULTS[fault](torch.ones(3))


def test_longer_training_reads_no_more_from_the_device():
    def reads(epochs):
        with simulated_cuda() as device:
            model, data = nn.Linear(3, 2), [torch.ones(40, 3), torch.arange(40) % 2]
            optimizer = torch.optim.AdamW(model.parameters())
            train(model, optimizer, data, epochs=epochs, batch_size=8, device="cuda")
            assert model.weight.is_cuda
            return device.reads

    assert 0 < reads(1) == reads(6)


def test_a_loss_that_reads_from_the_device_is_caught():
    def loss(model, rows):
        return model(rows).sum() / float(rows.sum())

    with simulated_cuda(), pytest.raises(RuntimeError, match="every training step"):
        model = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(model.parameters())
        train(model, optimizer, [torch.ones(4, 3)], loss, epochs=1, device="cuda")
