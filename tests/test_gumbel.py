"""Gumbel-max abduction, against rejection sampling and the properties that it must have."""

import numpy as np
import pytest
import torch
from scipy.stats import gumbel_r, ks_2samp, kstest

from causalnb import InputError, abduce_gumbel, gumbel_choice, gumbel_noise

DRAWS = 40_000
P, Q = torch.tensor([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])
INF = float("inf")


def seeded(seed=0, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def repeated(logits, observed, **options):
    return abduce_gumbel(logits, torch.full([DRAWS], observed), generator=seeded(), **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("observed", [0, 2])
def test_it_matches_rejection_sampling(observed, dtype):
    logits = np.array([1.0, 0.3, -1.0, -INF])
    prior = np.random.default_rng(0).gumbel(size=(200_000, 4))
    kept = prior[(logits + prior).argmax(1) == observed]
    ours = repeated(torch.tensor(logits), observed, dtype=dtype).numpy()
    # Differences between classes see the joint distribution, and not only its margins.
    for direction in [*np.eye(4), [1, -1, 0, 0], [1, 0, -1, 0], [0, 1, 1, 1]]:
        assert ks_2samp(kept @ direction, ours @ direction).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("given", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_any_observation_is_reproduced(given, dtype):
    scales = torch.tensor([1, 30, 5000])[:, None, None]
    logits = (scales * torch.randn(3, 40, 2000, generator=seeded())).to(given)
    logits[..., 1000:] = -INF
    observed = torch.randint(1000, (3, 40), generator=seeded(1))
    noise = abduce_gumbel(logits, observed, generator=seeded(), dtype=dtype)
    assert noise.dtype == dtype and noise.isfinite().all()
    assert torch.equal(gumbel_choice(logits, noise), observed)


@pytest.mark.parametrize("low", [-1e3, -1e9, -1e30, torch.finfo(torch.float32).min])
def test_a_hopeless_word_still_wins_every_time(low):
    logits = torch.tensor([0, 1, low])
    assert (gumbel_choice(logits, repeated(logits, 2)) == 2).all()


def test_no_draw_violates_stability():
    before, after = torch.randn(2, 2000, 30, generator=seeded())
    observed = torch.randint(30, (2000, 1), generator=seeded(1))
    instead = gumbel_choice(after, abduce_gumbel(before, observed[:, 0], generator=seeded(2)))
    gains = after - before
    assert (gains.gather(1, instead[:, None]) >= gains.gather(1, observed)).all()
    assert (instead != observed[:, 0]).sum() > 200


def test_abducing_a_sample_gives_back_the_prior():
    observed = torch.multinomial(P, DRAWS, replacement=True, generator=seeded(1))
    noise = abduce_gumbel(P.log(), observed, generator=seeded())
    assert torch.allclose(gumbel_choice(Q.log(), noise).bincount() / DRAWS, Q, atol=0.01)
    assert np.allclose(np.corrcoef(noise.T), np.eye(3), atol=0.02)
    for sample in (noise, repeated(P.log(), -100), gumbel_noise([DRAWS, 3], generator=seeded())):
        assert kstest(sample.flatten(), gumbel_r.cdf).pvalue > 1e-4


@pytest.mark.parametrize(("observed", "keeps"), [(0, 0.4), (1, 10 / 13), (2, 1)])
def test_the_chance_of_keeping_a_word_and_the_winner_s_mean_noise(observed, keeps):
    noise = repeated(P.log(), observed)
    kept = (gumbel_choice(Q.log(), noise) == observed).float().mean()
    assert abs(kept - keeps) < 0.01
    assert abs(noise[:, observed].mean() - np.euler_gamma + P[observed].log()) < 0.03


@pytest.mark.parametrize("shift", [-1000, 1000])
def test_shifting_the_logits_changes_nothing(shift):
    logits = P.double().log()
    assert torch.allclose(repeated(logits, 1), repeated(logits + shift, 1), rtol=0, atol=1e-9)


def test_shapes_broadcast_and_nothing_else_is_touched():
    logits = torch.randn(2, 6, 50_000, generator=seeded()).double().requires_grad_()[:, 1:]
    before, state = logits.detach().clone(), torch.get_rng_state()
    observed = torch.randint(50_000, (3, 2, 5), generator=seeded(1))
    noise = abduce_gumbel(logits, observed, generator=seeded())
    assert noise.shape == (3, 2, 5, 50_000) and not noise.requires_grad
    assert torch.equal(gumbel_choice(logits, noise), observed)
    assert torch.equal(noise, abduce_gumbel(logits, observed.tolist(), generator=seeded()))
    assert torch.equal(logits, before) and torch.equal(state, torch.get_rng_state())
    assert abduce_gumbel(P, 1, generator=seeded()).shape == (3,)
    assert abduce_gumbel(torch.zeros(0, 3), observed[0, 0, :0], generator=seeded()).shape == (0, 3)


@pytest.mark.parametrize(
    ("logits", "observed", "message"),
    [
        (torch.tensor([[0, 0], [0, -INF]]), [1, 1], r"probability zero, at \[1\]"),
        (torch.tensor([0, INF]), 0, r"\+inf"),
        (torch.tensor([0, torch.nan]), 0, "NaN"),
        (torch.tensor([-INF, -INF]), -100, "every class"),
        (P, 3, "classes are 0 to 2"),
        (P, -1, "classes are 0 to 2"),
        (P, 1.0, "whole numbers"),
        (P, "fine", "whole numbers"),
        (torch.zeros(2, 3), [0, 1, 2], "broadcast"),
        (torch.zeros(2, 3), torch.tensor([[0], [1]]), r"squeeze\(-1\)"),
        (torch.zeros(2, 2, 3), torch.zeros(2, 2, 1).long(), r"squeeze\(-1\)"),
        (torch.tensor([1, 2]), 0, "floating-point"),
        (P.numpy(), 0, "floating-point"),
    ],
)
def test_bad_input_is_refused(logits, observed, message):
    with pytest.raises(InputError, match=message):
        abduce_gumbel(logits, observed, generator=seeded())


def test_bad_generators_and_noise_are_refused():
    with pytest.raises(InputError, match=r"torch\.Generator"):
        abduce_gumbel(P, 0, generator=0)
    with pytest.raises(InputError, match="3 classes"):
        gumbel_choice(P, torch.zeros(1))
    with pytest.raises(InputError, match="NaN"):
        gumbel_choice(torch.tensor([0, torch.nan, 0]), P)


@pytest.mark.gpu
def test_on_cuda_with_a_generator_on_either_device():
    logits = 5 * torch.randn(4, 9, 50_000, generator=seeded())
    observed = torch.randint(50_000, (4, 9), generator=seeded(1))
    for device in ("cuda", "cpu"):
        noise = abduce_gumbel(logits.cuda(), observed, generator=seeded(0, device))
        assert noise.is_cuda and torch.equal(gumbel_choice(logits.cuda(), noise).cpu(), observed)
    assert torch.allclose(noise.cpu(), abduce_gumbel(logits, observed, generator=seeded()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_long_rows_choose_their_maximum_by_broadcasting(dtype):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, 1, 20_000, generator=generator).to(dtype)
    noise = gumbel_noise([2, 20_000], generator=generator)
    assert torch.equal(gumbel_choice(logits, noise), (logits + noise).argmax(-1))
    logits[4, 0, 7] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        gumbel_choice(logits, noise)
