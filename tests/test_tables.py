"""Tables become grids, and clips become batches that the layers take as they are."""

import dataclasses
import pickle
import random
import re
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import axialformer as af

pytestmark = pytest.mark.filterwarnings("error")  # torch only warns of a read-only array
NOON = datetime(2024, 3, 31, 12, tzinfo=UTC)  # 1,711,886,400 in Unix time


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


def frame_or_column(values):
    table = pd.DataFrame(values, index=range(len(values), 0, -1))
    return table if table.shape[1] > 1 else table[0]


HOLDERS = {
    "list": list,
    "tuple": tuple,
    "read-only array": read_only,
    "reversed array": lambda values: np.array(values[::-1])[::-1],
    "big-endian array": lambda values: np.array(values, np.array(values).dtype.newbyteorder(">")),
    "masked array that hides nothing": lambda values: np.ma.array(values, mask=False),
    "object array": lambda values: np.array(values, object),
    "list of numpy rows": lambda values: list(np.array(values)),
    "pandas": frame_or_column,
    "nullable pandas": lambda values: frame_or_column(values).convert_dtypes(),
    "categorical pandas": lambda values: frame_or_column(values).astype("category"),
    "tensor": lambda values: values if isinstance(values[0], str) else torch.from_numpy(np.array(values)),
}
CLOCKS = {"unix seconds": (1.7e9, 0.04), "unix nanoseconds": (1_700_000_000_000_000_001, 1)}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("clock", "ids"), [("unix seconds", [-3, 0, 2**60 + 1]), ("unix nanoseconds", ["10", "9", "ball"])]
)
def test_every_row_lands_in_its_cell(holder, clock, ids):
    start, step = CLOCKS[clock]
    times = [start + step * frame for frame in range(4)]
    cells = random.Random(0).sample([(frame, column) for frame in range(4) for column in range(3)], 10)
    hold = HOLDERS[holder]
    grid = af.to_grid(
        hold([times[frame] for frame, _ in cells]),
        hold([ids[column] for _, column in cells]),
        hold([[frame + 0.5, column + 0.5] for frame, column in cells]),
    )
    assert (grid.times.tolist(), grid.agents) == (times, ids)
    assert grid.x.dtype == (torch.float64 if holder == "tensor" else torch.float32)
    for frame in range(4):
        for column in range(3):
            there = (frame, column) in cells
            assert grid.mask[frame, column] == there
            assert grid.x[frame, column].tolist() == ([frame + 0.5, column + 0.5] if there else [0, 0])


def test_unsigned_columns_and_lists_of_tensors():
    grid = af.to_grid(np.array([9, 4], "uint32"), np.array([2**63 + 1, 5], "uint64"), [1, 2])
    assert (grid.times.dtype, grid.agents) == (torch.int64, [5, 2**63 + 1])
    grid = af.to_grid(list(torch.tensor([0.5, 1.5])), list(torch.tensor([7, 7])), list(torch.ones(2, 3)))
    assert (grid.times.dtype, grid.agents, grid.x.shape) == (torch.float32, [7], (2, 1, 3))


def test_gradients_reach_the_rows():
    rows = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    af.collate([af.to_grid([1, 0, 0], [0, 0, 1], rows)]).x.square().sum().backward()
    assert rows.grad.tolist() == [[2], [4], [6]]


@pytest.mark.parametrize(
    ("times", "agents", "features", "message"),
    [
        ([0.2, 0.1, 0.2, 0.2], list("abba"), [0] * 4, "agent 'a' has 2 rows at time 0.2: rows 0, 3,"),
        ([5] * 7, [3] * 7, [0] * 7, "agent 3 has 7 rows at time 5: rows 0, 1, 2, 3, 4, ...,"),
        ([0, np.nan], [1, 2], [0, 0], "times must be finite, got nan in row 1"),
        ([0, 1], [1, 2, 3], [0, 0], "got lengths 2, 3 and 2"),
        ([0, 1], [1, 2], [[0, 0]], "got lengths 2, 2 and 1"),
        ([0, None], [1, 2], [0, 0], "times must be numbers, got None in row 1"),
        (["00:01"], [1], [0], "times must be numbers, got '00:01' in row 0"),
        ([0], [1], pd.Series(pd.to_datetime(["2020-01-01"])), "total_seconds"),
        (pd.to_datetime(["2020-01-01"] * 2), [1, 1], [0, 0], "2 rows at time 2020-01-01 00:00:00"),
        (pd.to_datetime(["2020-01-01", None]), [1, 2], [0, 0], "no missing entries, got NaT in row 1"),
        (pd.to_datetime(["2020-01-01", None], utc=True), [1, 2], [0, 0], "got NaT in row 1"),
        (pd.to_timedelta(["1s", None]), [1, 2], [0, 0], "got NaT in row 1"),
        ([pd.NaT, NOON], [1, 2], [0, 0], "got NaT in row 0"),
        ([NOON, None], [1, 2], [0, 0], "got None in row 1"),
        (pa.array([NOON, None]), [1, 2], [0, 0], "got NaT in row 1"),
        ([NOON, NOON.replace(tzinfo=None)], [1, 2], [0, 0], "without a time zone or all with one, got"),
        (pd.Series([NOON.replace(tzinfo=None), NOON]), [1, 2], [0, 0], "in row 1, after datetime"),
        ([3, NOON], [1, 2], [0, 0], "in row 1, after 3 in row 0"),
        (np.array([1], "m8[M]"), [1], [0], "unit from weeks to nanoseconds, got timedelta64[M]"),
        (np.zeros((1, 1), "M8[s]"), [1], [0], "times must have shape (rows,), got (1, 1)"),
        (np.array([2**60, 0, 2**60 + 1], "M8[ns]"), [1, 2, 3], [0] * 3, "rows 0 and 2 differ, but both"),
        (torch.zeros(1).half(), [1], [0], "times must be float32, float64 or integer"),
        (np.array([2**63], "uint64"), [1], [0], "times must fit in int64"),
        ([[0], [1]], [1, 2], [0, 0], "times must have shape (rows,), got (2, 1)"),
        ([0, 1], pd.Series([1, None]), [0, 0], "agents must be finite, got nan in row 1"),
        ([0, 1], [1, np.nan], [0, 0], "all numbers or all strings, got nan in row 1"),
        ([0, 1], pd.Series(["a", None]), [0, 0], "all numbers or all strings, got nan in row 1"),
        ([0, 1], [1, "ball"], [0, 0], "got 'ball' in row 1, after 1 in row 0"),
        ([0, 1], "id", [0, 0], "agents must be a tensor, an array, a column or a list, got str"),
        ([0], [1], pd.DataFrame({"x": [1.0], "team": ["home"]}), "features must be numbers, got 'home'"),
        ([0, 1], [1, 2], [[0, 0], [0]], "features must be numbers, as many in every row"),
        ([0], [1], torch.zeros(1, 2, 3), "features must have shape (rows, features) or (rows,)"),
        ([0], [1], torch.tensor([1j]), "features must be real"),
        ([0, 1], [1, 1], [np.inf, 1e39], "features must fit in torch.float32, got 1e+39 in row 1"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(times, agents, features, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        af.to_grid(times, agents, features)


@pytest.mark.parametrize("holder", [holder for holder in HOLDERS if holder != "tensor"])
@pytest.mark.parametrize("pair", [(5411234.10, 5411234.20), (2**24, 2**24 + 1)])
def test_values_that_would_merge_are_refused_and_dtype_keeps_them(holder, pair):
    features = HOLDERS[holder]([[1, value] for value in pair])
    for times, agents in ([0, 1], [7, 7]), ([0, 0], [7, 8]):
        with pytest.raises(ValueError, match=r"feature 1 .* in row 0 and .* in row 1 .* Centre .* dtype="):
            af.to_grid(times, agents, features)
        assert af.to_grid(times, agents, features, dtype=torch.float64).x[..., 1].flatten().tolist() == [
            *pair
        ]


def noise(frames=500, agents=20):
    return np.random.default_rng(0).normal(size=(frames, agents))


def walks(scene, step):
    return np.linspace(0, scene, 20) + step * noise().cumsum(0)


def shuffled_grid(values, hold=np.asarray):
    order = np.random.default_rng(0).permutation(values.size)
    return af.to_grid(*np.divmod(order, values.shape[1]), hold(values.flatten()[order]))


COARSENED = {
    "walkers in a square": lambda: 5411234 + walks(50, 0.4),
    "walkers across a country": lambda: 5411234 + walks(500_000, 0.4),
    "latitudes in a city": lambda: 48.85 + walks(0.1, 2e-6),
    "gaps of NaN": lambda: np.where(noise() > 0, np.nan, 5411234 + walks(50, 0.1)),
    "gaps of 0": lambda: np.where(noise() > 1, 0, 5411234 + walks(50, 0.1)),
    "points on a map": lambda: 5411234 + 10 * noise(1, 1000),
    "Unix seconds": lambda: 1.7e9 + np.arange(500.0)[:, None] / 25,
    "Unix nanoseconds": lambda: 1_700_000_000_000_000_000 + np.arange(5)[:, None],
    "counters": lambda: 10**9 * np.arange(1, 9) + np.arange(50)[:, None],
    "unsigned counters": lambda: 2**63 + np.arange(50, dtype="uint64")[:, None],
    "underflow": lambda: 1e-50 * noise(),
}
ORDINARY = {
    "two million pitch coordinates": lambda: 52.5 + 20 * noise(100_000),
    "players who stand still": lambda: walks(105, 1e-9),
    "centred map coordinates": lambda: walks(5000, 0.4) - 2500,
    "pascals": lambda: 101325 + noise(),
    "three pressures": lambda: np.array([[1013.25], [1013.26], [1013.27]]),
    "kelvins": lambda: 293.15 + walks(0, 0.01),
    "a slow drift": lambda: 293.15 + 5 * np.sin(np.arange(50_000)[:, None] / 1e5),
    "a constant": lambda: np.full((9, 2), 5411234.1),
    "a constant after arithmetic": lambda: 9.81 + noise() - noise(),
    "large counts": lambda: (1e9 * np.abs(noise())).astype("int64"),
    "small unsigned counts": lambda: np.full((3, 2), 7, "uint16"),
    "flags": lambda: noise() > 1,
    "not finite": lambda: np.array([[np.nan, np.inf], [-np.inf, 5411234.1]]),
}


@pytest.mark.parametrize("hold", [np.asarray, np.ndarray.tolist])
@pytest.mark.parametrize("kind", COARSENED)
def test_a_feature_that_rounding_coarsens_is_refused(kind, hold):
    if kind == "unsigned counters" and hold is not np.asarray:
        hold = torch.from_numpy
    with pytest.raises(ValueError, match="feature 0 loses its detail"):
        shuffled_grid(COARSENED[kind](), hold)


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_feature_is_rounded(kind):
    values = ORDINARY[kind]()
    np.testing.assert_array_equal(shuffled_grid(values).x[..., 0], values.astype("float32"))


def test_dtype_rounds_as_asked():
    assert af.to_grid([0, 1], [7, 7], [2**24, 2**24 + 1], dtype=torch.float32).x.unique().tolist() == [2**24]
    rows = torch.tensor([1.5, 2.5], dtype=torch.float64, requires_grad=True)
    grid = af.to_grid([0.1, 0.2], [7, 7], rows, dtype=torch.bfloat16)
    grid.x.square().sum().backward()
    assert (grid.x.dtype, grid.times.tolist(), rows.grad.tolist()) == (torch.bfloat16, [0.1, 0.2], [3, 5])
    with pytest.raises(ValueError, match=r"must fit in torch\.float16, got 70000"):
        af.to_grid([0], [7], [70_000], dtype=torch.float16)
    for dtype in torch.int64, np.float64, "float64":
        with pytest.raises(TypeError, match="dtype must be a floating-point"):
            af.to_grid([0], [7], [1], dtype=dtype)


@pytest.mark.parametrize("hold", [np.ma.array, list, tuple])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("times", [0, -9999, 2]),
        ("agents", [0, -9999, 2]),
        ("features", [0.5, -9999, 2]),
        ("features", [[0, 1], [2, -9999], [4, 5]]),
    ],
)
def test_a_masked_entry_is_refused(name, values, hold):
    columns = {"times": [0, 1, 2], "agents": [7, 7, 7], "features": [1, 2, 3]}
    with pytest.raises(ValueError, match=f"{name} must have no masked entries, got one in row 1"):
        af.to_grid(**columns | {name: hold(np.ma.masked_equal(values, -9999))})


def test_a_masked_entry_in_nested_lists_is_refused():
    with pytest.raises(ValueError, match="features must have no masked entries, got one in row 1"):
        af.to_grid([0, 1], [7, 7], [[1, 2], [3, np.ma.masked]])


def test_tables_need_no_numpy():
    code = "import sys; sys.modules['numpy'] = None; import axialformer as af; af.to_grid([0], [0], [0.1])"
    code += (
        "; from datetime import date; days = [date.today()]; af.to_grid(days, [0], [1]).to_rows(dates=days)"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def test_a_huge_result_that_is_nearly_all_padding_is_refused():
    rows, same = np.arange(60_000), np.zeros(60_000)
    with pytest.raises(ValueError, match=r"60,000 distinct times and 60,000 distinct agents .* is 2 GiB"):
        af.to_grid(rows, rows, same)
    with pytest.raises(ValueError, match=r"clip\.x of 2 clips .* \(2, 60000, 60000, 1\), 26.8 GiB"):
        af.collate([af.to_grid(rows, rows * 0, same), af.to_grid(rows * 0, rows, same)])


def test_a_small_sparse_result_and_a_huge_full_one_are_made():
    assert torch.equal(af.to_grid(range(500), range(500), [1] * 500).x[..., 0], torch.eye(500))
    clips = [torch.empty(frames, 1000, 1000, device="meta") for frames in (1000, 10)]
    assert af.collate(clips).shape == (2, 1000, 1000, 1000)


class Events(NamedTuple):
    context: torch.Tensor
    context_mask: torch.Tensor
    context_times: torch.Tensor


def test_collate_keeps_the_structure_and_pads_every_axis():
    clips = [
        {"pair": (torch.tensor([[1, 2]]), "a"), "seen": torch.tensor([True]), "label": torch.tensor(3)},
        {"label": torch.tensor(4), "pair": (torch.tensor([[3], [4]]), "b"), "seen": torch.tensor([])},
    ]
    batch = af.collate(clips)
    assert type(batch["pair"]) is tuple
    assert batch["pair"][0].tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
    assert batch["pair"][1] == ["a", "b"]
    assert (batch["seen"].dtype, batch["seen"].tolist()) == (torch.bool, [[True], [False]])
    assert batch["label"].tolist() == [3, 4]


@pytest.mark.parametrize(("start", "step"), [*CLOCKS.values(), (-100.0, 0.5)])
def test_a_batch_gives_each_clip_what_it_gets_alone(start, step):
    def clip(frames, agents, events):
        rows = torch.randperm(frames * agents)[: frames * agents * 3 // 4].tolist()
        times = [start + step * (row // agents) for row in rows]
        grid = af.to_grid(times, [f"p{row % agents}" for row in rows], torch.randn(len(rows), 8))
        return grid, Events(torch.randn(events, 6), torch.ones(events, dtype=torch.bool), grid.times[:events])

    def run(grid, events):
        return model(grid.x, mask=grid.mask, times=grid.times, **events._asdict())

    rotary = af.RotaryTime(min_period=1.5, max_period=40)
    model = af.AxialTransformer(8, 2, 2, context_dim=6, window=af.Window(2 * step, step), rotary=rotary)
    clips = [clip(9, 2, 3), clip(4, 5, 0), clip(0, 0, 0), clip(6, 3, 4)]
    ((grid, events),) = DataLoader(clips, batch_size=4, collate_fn=af.collate)
    assert grid.agents == [each.agents for each, _ in clips]
    together = run(grid, events)
    assert not together[2].any()
    for number in (0, 1, 3):
        alone = run(*af.collate([clips[number]]))[0]
        assert_close(together[number, : alone.shape[0], : alone.shape[1]], alone, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("clips", "message"),
    [
        ([], "at least one clip"),
        (af.to_grid([0], [0], [0]), "a list of clips, got one Grid"),
        ([af.to_grid([0], [0], [0]), af.to_grid([0.5], [0], [0])], "clip.times must have one dtype"),
        ([{"a": 1}, {"a": 1, "b": 2}], "a dict of ['a'] in clip 0 and a dict of ['a', 'b'] in clip 1"),
        ([{"a": None}, {"a": torch.ones(1)}], "clip['a'] must be alike in every clip, got no tensor in"),
        ([(torch.ones(1),), (torch.ones(1, 1),)], "a 1-D tensor in clip 0 and a 2-D tensor in clip 1"),
    ],
)
def test_clips_that_differ_in_kind_are_refused(clips, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        af.collate(clips)


def grid_of(frames, agents, features):
    rows = torch.arange(frames * agents)
    return af.to_grid(rows // agents, rows % agents, torch.ones(len(rows), features))


@pytest.mark.parametrize(
    "clip",
    [
        lambda count: grid_of(4, 5, count),
        lambda count: grid_of(count, count, count),
        lambda count: grid_of(4, count + 3, count)._asdict(),
        lambda count: grid_of(4, 5, count).x,
        lambda count: (grid_of(4, 5, 1), Events(torch.ones(6, count), torch.ones(6).bool(), torch.ones(6))),
    ],
    ids=["grids", "grids with as many agents", "dicts", "tensors", "context"],
)
def test_clips_with_different_features_are_refused(clip):
    with pytest.raises(ValueError, match="as many features in every clip, got 2 in clip 0 and 3 in clip 2"):
        af.collate([clip(2), clip(2), clip(3)])


@pytest.mark.parametrize("features", [1, 5])
def test_an_empty_clip_has_no_say_in_the_features(features):
    batch = af.collate([grid_of(0, 1, features), grid_of(1, 1, 2)])
    assert batch.x.tolist() == [[[[0, 0]]], [[[1, 1]]]]


def test_a_last_axis_of_agents_is_padded_beside_a_mask():
    def clip(agents):
        return {"label": torch.ones(1, agents), "bias": torch.ones(agents, agents)}, grid_of(1, agents, 3)

    extras, _ = af.collate([clip(1), clip(2)])
    assert extras["label"].tolist() == [[[1, 0]], [[1, 1]]]
    assert extras["bias"].tolist() == [[[1, 0], [0, 0]], [[1, 1], [1, 1]]]


@pytest.mark.parametrize("holder", HOLDERS)
def test_fixed_frames_and_columns_keep_their_places(holder):
    hold = HOLDERS[holder]
    grid = af.to_grid([3, 1, 3], [7, 9, 9], [1, 2, 3], all_times=hold([2, 3, 1]), all_agents=hold([9, 8, 7]))
    assert (grid.times.tolist(), grid.agents) == ([1, 2, 3], [9, 8, 7])
    assert grid.x[..., 0].tolist() == [[2, 0, 0], [0, 0, 0], [3, 0, 1]]
    assert torch.equal(grid.mask, grid.x[..., 0] > 0)


def test_fixed_frames_set_the_dtype_and_need_no_rows():
    grid = af.to_grid([1], ["a"], [5], all_times=[0.5, 1.0, 0.5])
    assert (grid.times.tolist(), grid.mask.tolist()) == ([0.5, 1], [[False], [True]])
    grid = af.to_grid([], [], torch.empty(0, 3), all_times=[NOON], all_agents=["b", "a"])
    assert (grid.x.shape, grid.times.tolist(), grid.mask.any()) == ((1, 2, 3), [1_711_886_400], False)
    assert grid.to_rows(dates=[NOON])[:2] == ([], [])


@pytest.mark.parametrize(
    ("times", "fixed", "message"),
    [
        ([0, 1], {"all_agents": ["a"]}, "agent 'b' in row 1 is not in all_agents"),
        ([0, 1], {"all_agents": []}, "agent 'a' in row 0 is not in all_agents"),
        ([0, 1], {"all_agents": list("abca")}, "each agent once, got 'a' at 0 and at 3"),
        ([0, 1], {"all_agents": ["a", 1]}, "all_agents must be all numbers or all strings"),
        ([0, 9], {"all_times": range(3)}, "time 9 in row 1 is not in all_times, whose nearest is 2"),
        ([0, 1], {"all_times": []}, "time 0 in row 0 is not in all_times."),
        ([0, 1.5], {"all_times": range(3)}, "time 1.5 in row 1 is not in all_times"),
        ([0, 0.3], {"all_times": np.arange(5) * 0.1}, "whose nearest is 0.30000000000000004"),
        ([0, 0.1], {"all_times": torch.tensor([0, 0.1])}, "torch.float32, while times are torch.float64"),
        ([0, 2**60 + 1], {"all_times": [0, 2.0**60]}, "in row 1 is not in all_times"),
        ([0, 1], {"all_times": [0, np.nan]}, "all_times must be finite"),
        ([NOON] * 2, {"all_times": [NOON + timedelta(1)]}, "time 2024-03-31 12:00:00+00:00 in row 0"),
        ([NOON] * 2, {"all_times": [1_711_886_400]}, "with a time zone, like times, got numbers"),
        (pa.array([NOON] * 2), {"all_times": [NOON.replace(tzinfo=None)]}, "got dates without a time zone"),
    ],
)
def test_a_row_outside_the_fixed_grid_is_refused(times, fixed, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        af.to_grid(times, ["a", "b"], [0, 0], **fixed)


DATES = {
    "datetimes": list,
    "datetimes in mixed zones": lambda dates: [
        each.astimezone(timezone(timedelta(hours=hours))) for hours, each in enumerate(dates)
    ],
    "naive datetimes": lambda dates: [each.replace(tzinfo=None) for each in dates],
    "timestamps": lambda dates: list(DATES["pandas"](dates)),
    "pandas": lambda dates: frame_or_column(dates).dt.tz_convert("Europe/Paris"),
    "pandas in nanoseconds": lambda dates: DATES["pandas"](dates).dt.as_unit("ns"),
    "naive pandas": lambda dates: frame_or_column(dates).dt.tz_localize(None),
    "categorical pandas": lambda dates: DATES["pandas"](dates).astype("category"),
    "pandas on Arrow": lambda dates: DATES["pandas"](dates).astype("timestamp[us, Europe/Paris][pyarrow]"),
    "index": pd.DatetimeIndex,
    "NumPy": lambda dates: np.array(DATES["naive datetimes"](dates), "M8[ms]"),
    "NumPy scalars": lambda dates: list(DATES["NumPy"](dates).astype("M8[ns]")),
    "Arrow": lambda dates: pa.array(dates, pa.timestamp("us", "Europe/Paris")),
    "chunked Arrow": lambda dates: pa.chunked_array([DATES["Arrow"](dates)]),
}


@pytest.mark.parametrize("holder", DATES)
def test_dates_become_unix_seconds_and_come_back(holder):
    # The clocks of Paris go forward within these twelve hours.
    dates = DATES[holder]([NOON + timedelta(seconds=each) for each in (0.1, -43_200, 0)])
    grid = af.to_grid(dates, ["a", "b", "a"], [1, 2, 3])
    assert grid.times.tolist() == [1_711_843_200, 1_711_886_400, 1_711_886_400.1]
    assert torch.equal(af.to_grid(dates, ["a", "b", "a"], [1, 2, 3], all_times=dates).x, grid.x)
    rows = grid.to_rows(dates=dates)
    assert list(map(repr, rows.times)) == [repr(list(dates)[row]) for row in (1, 2, 0)]
    assert (rows.agents, rows.features.tolist()) == (["b", "a", "a"], [[2], [3], [1]])


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ([date(1969, 12, 31), date(1970, 1, 2)], [-86_400, 86_400]),
        (np.array(["1970-02", "2970-01"], "M8[M]"), [31 * 86_400, 365_243 * 86_400]),
        (np.array([-1500, 2], "M8[ms]"), [-1.5, 0.002]),
        ([timedelta(seconds=-0.1), timedelta(days=1)], [-0.1, 86_400]),
        (pd.to_timedelta([1, 2, 1_100_000_000]), [1e-9, 2e-9, 1.1]),
        ([pd.Timedelta(1), np.timedelta64(1, "W")], [1e-9, 604_800]),
        (np.array([1, 3], ">m8[25ms]"), [0.025, 0.075]),
    ],
)
def test_days_and_timedeltas_become_seconds(times, seconds):
    assert af.to_grid(times, [0] * len(times), seconds).times.tolist() == seconds


@pytest.mark.parametrize("year", [1698, 2024, 2241])
def test_microseconds_stay_apart(year):
    dates = np.datetime64(f"{year}-06-01", "us") + np.arange(10_000)
    assert len(af.to_grid(dates, [0] * len(dates), [0] * len(dates)).times) == len(dates)


@pytest.mark.parametrize(
    "reach", [timedelta(seconds=0.3), pd.Timedelta("300ms"), np.timedelta64(300_000_000, "ns")], ids=repr
)
def test_a_window_of_timedeltas_reads_the_same_dates_as_pandas(reach):
    window = af.Window(reach, 0 * reach)
    assert (window, type(window.past)) == (af.Window(0.3, 0), float)
    dates = pd.date_range(NOON, periods=30, freq="100ms")
    grid = af.collate([af.to_grid(dates, [0] * 30, torch.randn(30, 4))])
    weights = af.TemporalAttention(4, 1, window=window).attention_weights(grid.x, times=grid.times)
    counts = pd.Series(1, dates).rolling("300ms", closed="both").sum()
    assert weights.count_nonzero(4).flatten().tolist() == counts.tolist()


@pytest.mark.parametrize(
    "reach", [timedelta(-1), pd.NaT, np.timedelta64("NaT", "s"), np.timedelta64(1, "M"), NOON], ids=repr
)
def test_a_reach_that_is_no_length_of_time_is_refused(reach):
    with pytest.raises((TypeError, ValueError), match="past must"):
        af.Window(reach)


def test_a_window_is_stored_as_its_two_numbers():
    stored = b"\x80\x02caxialformer.windows\nWindow\n)\x81}(Vpast\nK\x02Vfuture\nK\x00ub."
    window = af.Window(timedelta(seconds=2), 0)
    assert pickle.loads(stored) == pickle.loads(pickle.dumps(window)) == window
    assert dataclasses.replace(window, future=timedelta(minutes=1)) == af.Window(2, 60)


def test_a_grid_moves_whole_and_only_its_features_change_dtype():
    grid = af.to_grid([NOON], ["a"], [1.5])
    for moved, device in (
        (grid.to(torch.half), "cpu"),
        (grid.to("meta", torch.half, non_blocking=True), "meta"),
    ):
        x, mask, times, agents = moved
        assert (x.dtype, mask.dtype, times.dtype, agents) == (torch.half, torch.bool, torch.float64, ["a"])
        assert {each.device.type for each in (x, mask, times)} == {device}
    with pytest.raises(TypeError, match="floating-point"):
        grid.to(torch.int64)


def test_a_batchs_output_becomes_each_clips_rows():
    clips = [af.to_grid([2, 1, 1], list("aba"), [1, 2, 3]), af.to_grid([5], ["c"], [4])]
    batch = af.collate(clips)
    output = (10 * batch.x[..., 0]).requires_grad_()
    tables = batch.to_rows(output)
    assert [(times.tolist(), agents, values.tolist()) for times, agents, values in tables] == [
        ([1, 1, 2], list("aba"), [30, 20, 10]),
        ([5], ["c"], [40]),
    ]
    sum(table.features.sum() for table in tables).backward()
    assert torch.equal(output.grad, batch.mask.float())
    assert_close(af.to_grid(*clips[0].to_rows())[:3], clips[0][:3])
    gaps = clips[0].to_rows(mask=~clips[0].mask)
    assert (gaps.times.tolist(), gaps.agents) == ([2], ["b"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": torch.ones(2, 2, 1)}, "values must start with the grid's axes (2, 2, 2), got (2, 2, 1)"),
        ({"values": np.ones((2, 2, 2))}, "values must be a tensor, got ndarray"),
        ({"mask": torch.ones(2, 2, 2)}, "mask must have dtype torch.bool"),
        ({"mask": torch.ones(2, 2).bool()}, "mask must have the grid's shape (2, 2, 2), got (2, 2)"),
        (
            {"mask": torch.tensor([[True, True], [False, False]]).expand(2, 2, 2)},
            "False in a batch's padding",
        ),
        (
            {"mask": torch.tensor([[True, False], [True, False]]).expand(2, 2, 2)},
            "False in a batch's padding",
        ),
        ({"dates": [NOON]}, "dates must hold the time of every row, but has none at 0 s"),
    ],
)
def test_rows_that_do_not_fit_the_grid_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        af.collate([grid_of(2, 2, 1), grid_of(1, 1, 1)]).to_rows(**arguments)
