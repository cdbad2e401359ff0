"""The soccer example's data, camera, events and baseline."""

from dataclasses import fields, replace

import numpy as np
import pytest
from matplotlib.path import Path as Outline
from numpy.testing import assert_allclose, assert_array_equal

from examples.soccer.files.outliers import drop_contradictions, drop_wild
from examples.soccer.interpolation import interpolate_linearly, straight_lines
from examples.soccer.simulation.touches import derive_touches
from examples.soccer.skillcorner import extract_match
from examples.soccer.storage import EMBEDDED_MATCH, load_match, save_match
from examples.soccer.task import Task, make_task
from examples.soccer.tracking import ROLES, Events, Tracking
from examples.soccer.training.scoring import compare, score

UNSEEN = (np.nan, np.nan)


def tracking_of(*tracks, sides, times=None):
    """One track an agent. Side 0 is the ball."""
    positions = np.array(tracks, dtype=np.float32).swapaxes(0, 1)
    return Tracking(
        times=np.arange(len(positions)) / 5 if times is None else np.array(times, dtype=float),
        positions=positions,
        on_pitch=np.ones(positions.shape[:2], dtype=bool),
        roles=np.array([ROLES.index("defender" if side else "ball") for side in sides]),
        sides=np.array(sides),
        shirts=np.arange(len(sides)),
    )


@pytest.fixture(scope="module")
def halves():
    return load_match()


def test_embedded_match_is_small_and_licensed():
    assert EMBEDDED_MATCH.stat().st_size < 3e6
    assert "Copyright (c) 2020 SkillCorner" in (EMBEDDED_MATCH.parent / "LICENSE").read_text()


def test_script_reproduces_the_embedded_match(halves, tmp_path):
    pytest.importorskip("kloppy")
    save_match(extract_match(), tmp_path / "match.npz")
    for written, embedded in zip(load_match(tmp_path / "match.npz"), halves, strict=True):
        for field in fields(Tracking):
            assert_array_equal(getattr(written, field.name), getattr(embedded, field.name), field.name)


def test_halves_are_whole_at_5_hz_with_eleven_a_side(halves):
    for half in halves:
        assert half.times[-1] - half.times[0] > 45 * 60
        assert_allclose(np.diff(half.times), 0.2)
        assert not half.on_pitch.all(), "both halves have substitutions"
        assert not (half.seen & ~half.on_pitch).any()
        for side in -1, 1:
            assert (half.on_pitch[:, half.sides == side].sum(axis=1) == 11).all()


def test_teams_change_ends(halves):
    lewandowski = [half.sides[half.shirts == 9][0] for half in halves]
    assert lewandowski == [1, -1]
    for half in halves:
        towards_own_goal = half.positions[..., 0] * half.sides
        assert np.nanmean(towards_own_goal[:, half.roles == ROLES.index("defender")]) > 5
        assert np.nanmean(towards_own_goal[:, half.roles == ROLES.index("forward")]) < 0


def test_wild_detections_are_dropped():
    jumper = [(0, 0), (1, 0), (30, 0), (3, 0), (4, 0)]
    ball = [(0, 0), (6, 0), (12, 0), UNSEEN, (12, 45)]
    cleaned = drop_wild(tracking_of(jumper, ball, sides=[1, 0]))
    assert_array_equal(cleaned.seen.T, [[1, 0, 0, 0, 1], [1, 1, 1, 0, 0]])


def test_of_two_stretches_that_no_run_can_join_the_shorter_gives_way():
    mistaken = [(0, 0)] * 4 + [(30, 0)] * 2 + [UNSEEN] + [(1, 0)] * 4
    sprinting = [(2.2 * frame, 0) for frame in range(11)]
    cleaned = drop_contradictions(tracking_of(mistaken, sprinting, sides=[1, 1]))
    assert_array_equal(cleaned.seen.T, [[1] * 4 + [0] * 3 + [1] * 4, [1] * 11])


def test_interpolator_draws_lines_in_time_and_holds_the_ends():
    tracking = tracking_of([UNSEEN, (0, 8), UNSEEN, (4, 0), UNSEEN], sides=[1], times=[0, 1, 2, 5, 6])
    assert_allclose(interpolate_linearly(tracking)[:, 0], [(0, 8), (0, 8), (1, 6), (4, 0), (4, 0)])


def test_interpolator_puts_the_never_seen_at_a_centroid_of_those_on_the_pitch():
    tracking = tracking_of(
        [(0, 0)], [(4, 6)], [(50, 30)], [(-10, 3)], [UNSEEN], [UNSEEN], sides=[1, 1, 1, -1, 1, 0]
    )
    tracking.on_pitch[0, 2] = False
    assert_allclose(interpolate_linearly(tracking)[0, 4:], [(2, 3), (-2, 3)])
    assert_array_equal(interpolate_linearly(tracking.keep(np.array(False))), 0)


def test_score_averages_over_detections_for_players_and_ball_apart():
    truth = tracking_of([(3, 4), (0, 1)], [(0, 9), UNSEEN], [UNSEEN, (6, 8)], sides=[1, -1, 0])
    assert score(compare(np.zeros((2, 3, 2)), Task(truth, None, truth))) == (5, 10)


@pytest.mark.parametrize(("distance", "touches"), [(1.5, 1), (2.5, 0)])
def test_a_touch_is_a_turn_of_the_ball_within_reach(distance, touches):
    ball = [(0, 0), (2, 0), (4, 0), (4, 2), (4, 4)]
    passed_by, turner = [(2, 0.5)] * 5, [(4 + distance, 0)] * 5
    events = derive_touches(tracking_of(ball, passed_by, turner, sides=[0, 1, -1]))
    assert events.times.tolist() == [0.4] * touches
    assert events.positions.tolist() == [[4, 0]] * touches
    assert events.agents.tolist() == [2] * touches


def test_ball_runs_straight_between_events():
    events = Events(np.array([1.0, 3.0]), np.array([(0, 0), (8, 4)]), np.array([0, 1]), np.array([0, 0]))
    ball = tracking_of([UNSEEN] * 3, sides=[0], times=[0, 1.5, 4])
    assert_allclose(straight_lines(ball, events)[:, 0], [(0, 0), (2, 1), (8, 4)])


def test_the_narrow_camera_neither_shows_nor_follows_the_ball(halves):
    half = halves[0]
    moved = replace(half, positions=half.positions + 20 * half.is_ball[:, None].astype(np.float32))
    task, other = (make_task(each, np.random.default_rng(0)) for each in (half, moved))
    assert_array_equal(task.view, other.view)
    assert not task.visible.seen[:, half.is_ball].any()


def test_the_drawn_view_holds_the_players_who_are_seen(halves):
    task = make_task(halves[0].cut(slice(1000)), np.random.default_rng(0))
    players = ~task.visible.is_ball
    for frame in range(100, 1000, 50):
        outline = Outline(task.view[frame])
        assert_array_equal(
            outline.contains_points(halves[0].positions[frame, players]), task.visible.seen[frame, players]
        )


def test_task_splits_the_detections_and_blurs_the_events(halves):
    half = halves[0]
    task = make_task(half, np.random.default_rng(0))
    assert_array_equal(task.visible.seen.astype(int) + task.answers.seen, half.seen)
    assert 0.2 < task.answers.seen.sum() / half.seen.sum() < 0.5

    touches = derive_touches(half)
    nearest = np.abs(task.events.times[:, None] - touches.times).argmin(axis=1)
    assert np.median(np.abs(task.events.times - touches.times[nearest])) > 0.1
    assert np.median(np.linalg.norm(task.events.positions - touches.positions[nearest], axis=1)) > 2.5
