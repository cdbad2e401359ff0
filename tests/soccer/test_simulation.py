"""The simulated broadcast, the augmentations, the smoother and the retiming of events."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from examples.soccer.ours.fitting import error, fit
from examples.soccer.ours.retiming import retime
from examples.soccer.ours.smoother import smooth
from examples.soccer.ours.viewpoint import camera_side
from examples.soccer.simulation.augmentation import change_pace, change_shape
from examples.soccer.simulation.camera import Pinhole
from examples.soccer.simulation.touches import blur, derive_touches
from examples.soccer.tracking import NO_EVENTS
from tests.support.soccer_files import simulated

TRUTH = simulated(1500).answers


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_pinhole_sees_players_near_the_ball_with_its_noise(rng):
    visible = Pinhole(cut_interval=1e9).film(TRUTH, rng)
    near = np.linalg.norm(TRUTH.positions - TRUTH.ball[:, None], axis=-1)[:, ~TRUTH.is_ball]
    seen = visible.seen[:, ~TRUTH.is_ball]
    assert seen[near < 5].mean() > 0.95
    assert seen[near > 40].mean() < 0.1
    assert not visible.seen[:, TRUTH.is_ball].any()
    assert np.nanstd(visible.positions - TRUTH.positions) == pytest.approx(0.5, abs=0.05)
    assert (camera_side(visible), camera_side(visible.mirror(1, -1))) == (-1, 1)


@pytest.mark.parametrize("change", [change_pace, change_shape])
def test_augmentation_keeps_the_ball_with_its_actor(change, rng):
    truth, events = change(TRUTH, derive_touches(TRUTH), rng)
    assert np.abs(truth.positions[:900] - TRUTH.positions[:900]).mean() > 1
    for place in truth.ball[events.frames(truth.times)], events.of_actors(truth.positions, truth.times):
        assert np.median(np.linalg.norm(place - events.positions, axis=-1)) < 2


def test_the_smoother_carries_an_unseen_player_along_with_the_others():
    """Everyone runs out and back. A straight line would leave the unseen one standing."""
    out_and_back = np.float32(10) * np.sin(np.linspace(0, np.pi, 50, dtype=np.float32))[:, None, None] ** 2
    truth = replace(TRUTH.cut(slice(50)), positions=TRUTH.positions[0] / 2 + out_and_back * [1, 0])
    lost = np.flatnonzero(truth.is_outfield)[0]
    seen = np.ones((50, 23), bool)
    seen[1:-1, lost] = False
    positions = smooth(truth.keep(seen), NO_EVENTS)
    assert 5 < positions[25, lost, 0] - positions[0, lost, 0] < 11
    assert_allclose(positions[seen], truth.positions[seen], atol=0.3)


def test_the_smoother_ignores_those_off_the_pitch():
    visible = simulated().visible
    benched = replace(visible, on_pitch=visible.on_pitch & (np.arange(23) != 3))
    benched = benched.keep(benched.on_pitch)
    others = np.arange(23) != 3
    arrays = {
        name: value[:, others] if value.ndim > 1 else value[others]
        for name, value in vars(visible).items()
        if name != "times"
    }
    log = NO_EVENTS
    assert_allclose(smooth(benched, log)[:, others], smooth(replace(visible, **arrays), log), atol=1e-2)


def test_a_loose_clock_is_measured_and_tightened(rng):
    touches = derive_touches(TRUTH)
    exact = replace(
        touches,
        positions=touches.of_actors(TRUTH.positions, TRUTH.times),
        types=np.arange(len(touches.times)),
    )
    loose = blur(exact, rng, seconds=1.2, metres=0.8)
    log = retime(TRUTH, loose)
    assert log.seconds == pytest.approx(1.2, rel=0.35)
    before, after = (np.abs(each.times - exact.times[each.types]).mean() for each in (loose, log.events))
    assert after < 0.8 * before
    assert_array_equal(retime(TRUTH, exact).events.times, exact.times)


def test_fitting_the_springs_lowers_the_error():
    tasks = [simulated(150)]
    first, later = (error(fit(tasks, steps), tasks) for steps in (1, 4))
    assert later < 0.97 * first
