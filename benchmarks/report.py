"""Turn benchmark results into the docs' tables and plots: ``python -m benchmarks.report results.json``."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import NamedTuple

FEWEST_TURNS = 7


class Gain(NamedTuple):
    """A line of a table: the time of the fastest of ``over``, divided by that of ``ours``."""

    over: list[str]
    target: float | None = None
    note: str = ""
    ours: str = "ours"
    table: str = "speed"


def markdown(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def medians(results):
    assert all(len(result["seconds"]) >= FEWEST_TURNS for result in results.values())
    return {name: median(result["seconds"]) for name, result in results.items()}


def gains(records, table):
    """Yield each record and gain of a table, with the fastest rival and the ratio."""
    for record in records:
        for gain in map(Gain._make, record.get("gains", [])):
            if gain.table == table:
                times = medians(record["contenders"])
                rival = min(gain.over, key=times.get)
                yield record, gain, rival, times[rival] / times[gain.ours]


def milliseconds(seconds):
    return f"{1e3 * seconds:.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def gain_rows(records, table):
    for record, gain, rival, ratio in gains(records, table):
        times = medians(record["contenders"])
        row = [
            record["row"],
            milliseconds(times[gain.ours]),
            rival + f" ({gain.note})" * bool(gain.note),
            milliseconds(times[rival]),
            f"{ratio:.2f}x",
            f"{gain.target:g}x" + ", missed" * (ratio < gain.target) if gain.target else "",
        ]
        yield row + [f"{record['share']:.0%}" if "share" in record else ""] * (table == "speed")


def detail_rows(record):
    for number, (name, result) in enumerate(record["contenders"].items()):
        seconds = result["seconds"]
        yield [
            "" if number else record["row"],
            name,
            milliseconds(median(seconds)),
            f"{milliseconds(min(seconds))} to {milliseconds(max(seconds))}",
            str(len(seconds)),
            f"{result['peak_bytes'] / 1e6:.1f}" if result["peak_bytes"] else "",  # torch cannot see ONNX's
        ]


def memory_row(record):
    rival, target = record["memory"]
    ours, theirs = (record["contenders"][name]["peak_bytes"] / 1e6 for name in ("ours", rival))
    verdict = f"{target:.2f}" + ", missed" * (ours > target * theirs)
    return [record["row"], f"{ours:.0f}", rival, f"{theirs:.0f}", f"{ours / theirs:.2f}", verdict]


def gpu_rows(record):
    """A target is met only if every peer ran."""
    results = record["contenders"]
    measures = {"ms": {name: 1e3 * seconds for name, seconds in medians(results).items()}}
    wanted = [(gain, "ms") for gain in map(Gain._make, record["gains"])]
    if "memory_target" in record:
        measures["MB"] = {name: result["peak_bytes"] / 1e6 for name, result in results.items()}
        wanted += [(gain._replace(target=record["memory_target"]), "MB") for gain, _ in wanted]
    for gain, unit in wanted:
        values, reasons = measures[unit], record.get("absent", {})
        rival = min(values.keys() & set(gain.over), key=values.get, default=None)
        ratio = values[rival] / values[gain.ours] if rival and gain.ours in values else None
        absent = [name for name in (gain.ours, *gain.over) if name not in values]
        absent = "; ".join(
            f"no {name}" + (f" ({reasons[name]})" if name in reasons else "") for name in absent
        )
        if gain.target:
            missed = ratio is not None and ratio < gain.target
            verdict = f"{gain.target:g}x, " + (
                "missed" if missed else f"unproven: {absent}" if absent else "met"
            )
        ours, its = (f"{values[name]:.4g} {unit}" if name in values else "" for name in (gain.ours, rival))
        gained = f"{ratio:.2f}x" if ratio else ""
        yield [record["row"], gain.ours, ours, rival or "", its, gained, verdict if gain.target else absent]


def ceilings(records):
    """Map each dtype and thread count to the FLOP/s of each product."""
    return dict(record["ceiling"] for record in records if "ceiling" in record)


def tables(records):
    header = ["case", "ours, ms", "against", "its ms", "gain", "target"]
    contents = {
        "details": (
            ["case", "contender", "median, ms", "range, ms", "turns", "peak, MB"],
            [row for record in records if "row" in record for row in detail_rows(record)],
        ),
        "shapes": (
            ["shape", "batch x frames x agents", "context", "absent", "dim", "heads"],
            list(dict.fromkeys(tuple(record["shape"]) for record in records if "shape" in record)),
        ),
        "ceilings": (
            ["setting", "each library's fastest product, GFLOP/s"],
            [
                [setting, ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items())]
                for setting, rates in ceilings(records).items()
            ],
        ),
        "figures": (
            ["what", "measured", "target"],
            [row for record in records for row in record.get("figures", [])],
        ),
        **{name: (header, list(gain_rows(records, name))) for name in ("ablations", "absent", "pairs")},
        "pairs-memory": (
            ["case", "our peak, MB", "against", "its peak, MB", "share", "target"],
            [memory_row(record) for record in records if "memory" in record],
        ),
        "scenes": (
            ["case", "tokens", "temporal pairs", "map pairs", "agent pairs", "source"],
            [record["scene"] for record in records if "scene" in record],
        ),
        "traced": (
            [
                "case",
                "inference: operators, GB",
                "training",
                "the host's operators",
                "waits",
                "limit in inference",
            ],
            [record["traced"] for record in records if "traced" in record],
        ),
        "gpu": (
            ["case", "back end", "ours", "fastest peer", "the peer", "gain", "target, and who is absent"],
            [row for record in records if "absent" in record for row in gpu_rows(record)],
        ),
        "speed": ([*header, "of the ceiling"], list(gain_rows(records, "speed"))),
    }
    return {name: markdown(header, rows) for name, (header, rows) in contents.items() if rows}


def machine(info):
    processor = f"{info['threads']} cores of an {info['cpu']['brand_raw']} ({info['capability']})"
    versions = ", ".join(f"{name} {version}" for name, version in info["versions"].items())
    warning = " This was a smoke test at tiny sizes: the figures mean nothing." * info["smoke"]
    return f"Measured on {info['device'] or processor}, with {versions}.{warning}"


def plot(records, folder):
    from matplotlib.figure import Figure

    lines = list(gains(records, "speed"))[::-1]
    labels = [f"{record['row']}: {rival}" for record, _, rival, _ in lines]
    ratios = [ratio for *_, ratio in lines]
    figure = Figure(figsize=(10, 1.5 + 0.25 * len(lines)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if ratio >= (gain.target or 1) else "#d9702e" for _, gain, _, ratio in lines]
    bars = axes.barh(labels, ratios, color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    targets = [gain.target or float("nan") for _, gain, _, _ in lines]
    axes.plot(targets, labels, "|", color="black", markersize=14, label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="the peer's time over ours")
    axes.margins(x=0.1, y=0.01)
    axes.legend()
    figure.savefig(folder / "speed.png", dpi=90)

    for crowds in (record["crowds"] for record in records if "crowds" in record):
        figure = Figure(figsize=(5, 3.2), layout="constrained")
        axes = figure.subplots()
        for kind in ("joint", "axial"):
            axes.loglog(crowds["agents"], [1e3 * each for each in crowds[kind]], "o-", label=kind)
        axes.set_xticks(crowds["agents"], map(str, crowds["agents"]))
        axes.minorticks_off()
        axes.set(xlabel="agents", ylabel="attention core, ms")
        axes.legend()
        figure.savefig(folder / "scaling.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file written by pytest's --benchmark-json")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "_results")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text(encoding="utf-8"))
    records = results["records"]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, text in {**tables(records), "machine": machine(results["machine_info"])}.items():
        (arguments.out / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    plot(records, arguments.out)


if __name__ == "__main__":
    main()
