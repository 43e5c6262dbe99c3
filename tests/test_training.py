"""The training loop on two processes, and resuming it."""

import errno
import itertools
import os
import socket
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
import trainings
from safetensors.torch import load_file
from torch import nn
from trainings import ESTIMATORS, JOINT, LOOPS, exactly, fitted, head, rows, stop_at, worst_row

from causalnb import InputError, checkpoints
from causalnb.core.training import train
from causalnb.neural.tde import DeconfoundedHead

WHOLE = {"worst_row", "batch_norm"}
WHOLE |= {"invariant", "segmenter", "tagger", "concepts", "extractor", "two_heads"}


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_one_process_is_the_plain_loop_bit_for_bit():
    x, y = rows(37)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), head()).double()
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
        torch.manual_seed(0)
        for _ in range(3):
            for batch in torch.randperm(37).tensor_split(5):
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    assert same(trainings.with_dropout()[1:], model.state_dict().values())


def test_two_processes_match_one(tmp_path, subtests):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [
            sys.executable,
            *launch.split(),
            trainings.__file__,
            tmp_path,
            *LOOPS,
            *ESTIMATORS,
            *JOINT,
        ],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1"},
        check=True,
        timeout=900,
    )

    def saved(name):
        first, second = (list(np.load(tmp_path / f"{name}{rank}.npz").values()) for rank in (0, 1))
        assert same(first, second), "The processes ended differently."
        return first[:-1], first[-1]

    assert not list(tmp_path.glob("cache/computed/*writer*")), "Only one might find this later."
    for name, job in (LOOPS | ESTIMATORS).items():
        with subtests.test(name), exactly():
            found, divided_steps = saved(name)
            assert (divided_steps == 0) == (name in WHOLE)
            for number, (two, one) in enumerate(zip(found, job(), strict=True)):
                doubles = name in LOOPS and number > 0
                np.testing.assert_allclose(two, one, atol=1e-9 if doubles else 1e-4, rtol=0)
    for name in ("other_rows", "other_closure"):
        assert "different data" in str(saved(name)[0][0])
    *resumed, steps = saved("resumed")[0]
    assert same(resumed, saved("with_dropout")[0]) and steps == 15 - 7


def test_an_estimator_resumes_after_a_kill(tmp_path):
    command = [sys.executable, trainings.__file__, tmp_path, "tde"]
    environment = os.environ | {"STALL_AT": "33", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        said = child.stdout.readline()
        child.kill()
    assert said == "stalled\n" and not (tmp_path / "tde.npz").exists()
    files = list(tmp_path.glob("checkpoints/[!.]*"))
    assert len(files) == 2 and all(map(load_file, files))  # one fold is done, and one begun
    with stop_at(None) as all_steps:
        expected = trainings.tde()
    with checkpoints(tmp_path / "checkpoints"), stop_at(None) as steps:
        assert same(trainings.tde(), expected)
    assert len(steps) == len(all_steps) - 32


def final_weights(job):
    """Every weight that `job` trains, as its last optimiser left them."""
    with patch("torch.optim.lr_scheduler.CosineAnnealingLR", wraps=SCHEDULE) as schedule:
        job()
    groups = schedule.call_args.args[0].param_groups
    return [weight.detach() for group in groups for weight in group["params"]]


SCHEDULE = torch.optim.lr_scheduler.CosineAnnealingLR


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_estimator_resumes_to_the_same_weights(name, tmp_path, monkeypatch):
    with stop_at(None) as all_steps:
        expected = final_weights(ESTIMATORS[name])
    monkeypatch.setenv("CAUSALNB_CACHE", str(tmp_path / "empty"))
    with checkpoints(tmp_path / "saved", seconds=0), stop_at(3), pytest.raises(KeyboardInterrupt):
        ESTIMATORS[name]()
    monkeypatch.setenv("CAUSALNB_CHECKPOINTS", str(tmp_path / "saved"))
    with stop_at(None) as steps:
        assert same(final_weights(ESTIMATORS[name]), expected)
    assert len(steps) == len(all_steps) - 2


def variant(x=None, shift=0.0, rate=0.05, tau=16.0, start=0, frozen=False, **options):
    hidden = torch.zeros(5000).index_fill(0, torch.tensor(2500), shift)
    with torch.random.fork_rng():
        torch.manual_seed(start)
        model = head().double()
    model[1].tau = tau
    model[0].bias.requires_grad_(not frozen)
    tensors = [rows(37)[0] if x is None else x, rows(37)[1]]
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    options = {"epochs": 1, "batch_size": 8, "device": "cpu"} | options
    with stop_at(None) as steps:
        train(model, optimizer, tensors, lambda *b: worst_row(*b) * (1 + hidden.sum()), **options)
    return len(steps)


def test_a_checkpoint_serves_no_other_training(tmp_path):
    edited = rows(37)[0]
    edited[20, 3] += 1e-9
    changes = {"x": edited, "shift": 1.0, "rate": 0.06, "tau": 8.0, "start": 1, "frozen": True}
    changes |= {"seed": 1, "batch_size": 9, "sampling_weights": torch.ones(37)}
    with checkpoints(tmp_path):
        assert [variant(), variant()] == [5, 0]
        assert {name: variant(**{name: changes[name]}) for name in changes} == dict.fromkeys(
            changes, 5
        )
        assert variant(epochs=2) == 10
        with patch("causalnb.core.checkpoints.library_identity", lambda: "a later release"):
            assert variant() == 5
    assert variant() == 5


def test_draws_are_skipped_and_not_computed_again(tmp_path):
    def job():
        scales = (1 + number for number in itertools.count())
        return fitted(head, rows(37), lambda *b: next(scales) * worst_row(*b), draws=scales)

    with checkpoints(tmp_path, seconds=0):
        with stop_at(8), pytest.raises(KeyboardInterrupt):
            job()
        calls = []
        with nn.modules.module.register_module_forward_hook(lambda part, *_: calls.append(part)):
            found = job()
    assert same(found, job())
    assert sum(isinstance(part, DeconfoundedHead) for part in calls) == 15 - 7


def test_what_cannot_be_resumed_is_refused(tmp_path):
    def job():
        seen = [0.0]

        def loss(*batch):
            seen.append((value := worst_row(*batch)).item())
            return value * (1 + seen[-2])

        fitted(head, rows(37), loss)

    with checkpoints(tmp_path, seconds=0), (tmp_path / "log").open("w") as log:
        with stop_at(8), pytest.raises(KeyboardInterrupt):
            job()
        with pytest.raises(InputError, match="cannot resume"):
            job()
        with pytest.raises(InputError, match="open file"):
            fitted(head, rows(37), lambda *batch: log.write(".") * worst_row(*batch))
    with pytest.raises(InputError, match="seconds"), checkpoints(tmp_path, float("nan")):
        pass


def test_a_damaged_checkpoint_or_a_full_disk_costs_only_time(tmp_path):
    expected, full = trainings.with_dropout(), OSError(errno.ENOSPC, "No space left on device")
    with checkpoints(tmp_path):
        with patch("os.fsync", side_effect=full), pytest.warns(UserWarning, match="No space"):
            assert same(trainings.with_dropout(), expected)
        assert {path.name for path in tmp_path.iterdir()} <= {".lock"}
        trainings.with_dropout()
        (file,) = tmp_path.glob("*.safetensors")
        file.write_bytes(file.read_bytes()[:-9])
        assert same(trainings.with_dropout(), expected)


def test_training_in_inference_mode_is_refused_by_name():
    model, data = nn.Linear(3, 2), [torch.ones(4, 3), torch.arange(4) % 2]
    with torch.inference_mode(), pytest.raises(InputError, match="inference_mode"):
        train(model, torch.optim.SGD(model.parameters()), data, epochs=1)
