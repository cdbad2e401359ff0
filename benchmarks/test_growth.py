"""How the attention core's time grows with frames and agents."""

from functools import partial

from benchmarks.growth import CROWDS, FRAMES, LENGTHS, axial, exponent, joint
from benchmarks.racing import race
from benchmarks.report import medians


def test_more_frames(benchmark, record):
    seconds = medians(race(benchmark, {time: partial(axial, "auto", time, 8) for time in LENGTHS}))
    slope = exponent(LENGTHS, seconds.values())
    record["figures"] = [["Exponent in T of the core's time, 250 to 2,000 frames", f"{slope:.2f}", "about 2"]]


def test_more_agents(benchmark, record):
    kinds = {"axial": axial, "joint": joint}
    builders = {
        f"{kind} {agents}": partial(kinds[kind], "auto", FRAMES, agents)
        for kind in kinds
        for agents in CROWDS
    }
    seconds = medians(race(benchmark, builders))
    times = {kind: [seconds[f"{kind} {agents}"] for agents in CROWDS] for kind in kinds}
    ratios = ", ".join(f"{slow / fast:.1f}x" for fast, slow in zip(*times.values(), strict=True))
    label = f"Joint over axial attention's time, {FRAMES} frames and {', '.join(map(str, CROWDS))} agents"
    record.update(crowds={"agents": CROWDS, **times}, figures=[[label, ratios, ""]])
