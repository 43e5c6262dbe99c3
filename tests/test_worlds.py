import numpy as np
import pytest

from causalnb import SCM, InputError
from causalnb.worlds import tables
from causalnb.worlds.pictures import long_tail_counts
from causalnb.worlds.scm import Choice, Coin, Normal
from causalnb.worlds.stories import sample_stories


def test_exact_answers_match_pencil_and_paper():
    world = SCM(
        z=Coin(0.25), t=Coin(lambda z: 0.2 + 0.6 * z), y=Normal(lambda t, z: t * (1 + z) + z)
    )
    assert world.effect("t", "y") == pytest.approx(1.25)
    assert world.effect("t", "y", target="att") == pytest.approx(1 + 0.2 / 0.35)
    assert SCM(x=Normal(1, sd=2), y=Normal(lambda x: x**2)).mean("y") == pytest.approx(5)


@pytest.mark.parametrize(
    ("world", "treatment", "outcome"),
    [
        (tables.photo_world(), "photo", "helpful"),
        (tables.priced_photo_world(), "photo", "score"),
        (tables.hint_world(0.1), "hint", "solved"),
        (tables.steps_world(), "hint", "solved"),
        (tables.effort_world(), "hint", "marks"),
    ],
)
def test_exact_effects_match_simulated_counterfactuals(world, treatment, outcome):
    actual = world.sample(100_000)
    treated, control = (world.do(**{treatment: arm}).sample(100_000)[outcome] for arm in (1, 0))
    assert np.array_equal(actual[outcome], np.where(actual[treatment], treated, control))
    assert not set(world.hidden) & set(actual)
    for target, gaps in [
        ("ate", treated - control),
        ("att", (treated - control)[actual[treatment] == 1]),
    ]:
        assert world.effect(treatment, outcome, target=target) == pytest.approx(
            gaps.mean(), abs=4 * gaps.sem()
        )


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: SCM(rain=Coin(), wet=Coin(lambda rainn: rainn)), "Did you mean 'rain'"),
        (lambda: SCM(a=Coin(lambda b: b), b=Coin(lambda a: a)), "cycle"),
        (lambda: SCM(a=Coin(1.2)).sample(5), r"\[0, 1\]"),
        (lambda: SCM(a=Coin()).do(b=1), "Unknown variable"),
        (lambda: SCM(a=Coin(0), b=Coin()).mean("b", {"a": 1}), "probability zero"),
        (lambda: SCM(a=Choice(range(3000)), b=Choice(range(3000))).distribution(*"ab"), "states"),
        (lambda: SCM(x=Normal(), y=Coin(lambda x: x > 0.4)).mean("y"), "jumps"),
        (lambda: SCM(x=Normal(), y=Coin(lambda x: x > 0.4)).distribution("y"), "jumps"),
        (lambda: SCM(x=Choice([1, np.nan])).mean("x"), "finite"),
        (lambda: SCM(x=lambda: 1), "Wrap"),
        (lambda: SCM(x=Coin()).do(x=[1, 0]).sample(3), "shape"),
        (lambda: Normal(sd=-1), "sd"),
    ],
)
def test_bad_worlds_are_refused(act, cause):
    with pytest.raises(InputError, match=cause):
        act()


def test_long_tails_have_the_published_sizes():
    assert long_tail_counts(10, 5000, 100).sum() == 12_406
    counts = long_tail_counts(100, 500, 100)
    assert (counts.sum(), (counts > 100).sum(), (counts < 20).sum()) == (10_847, 35, 30)


def test_a_counterfactual_story_keeps_its_background():
    for story in sample_stories(24).itertuples():
        assert story.counterfactual != story.initial and story.references[0] != story.ending
        assert story.detail in story.ending and story.detail in story.references[0]
