"""The wheel holds the library alone, and the README's snippet runs from it, even without Numba."""

import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def requirements(distribution):
    """Return the names of what a plain install of a distribution asks for."""
    wanted = map(Requirement, distribution.requires or [])
    return {each.name for each in wanted if each.marker is None or each.marker.evaluate({"extra": ""})}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Build from a copy, because setuptools would reuse stale files in the checkout's build folder."""
    scratch = tmp_path_factory.mktemp("wheel")
    leftovers = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "_build", "build", "dist", "outputs"
    )
    shutil.copytree(ROOT, scratch / "source", ignore=leftovers)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=scratch / "source", check=True)
    with zipfile.ZipFile(*scratch.glob("*.whl")) as wheel:
        wheel.extractall(scratch / "site")
    return scratch / "site"


def test_the_wheel_holds_the_whole_library_and_nothing_else(unpacked):
    (info,) = unpacked.glob("*.dist-info")
    packed = {path.relative_to(unpacked) for path in unpacked.rglob("*.*") if not path.is_relative_to(info)}
    sources = {path.relative_to(ROOT) for path in ROOT.glob("axialformer/**/*.py")}
    assert packed == sources | {Path("axialformer/py.typed")}
    assert requirements(metadata.Distribution.at(info)) == {"torch", "einops", "numba"}


def test_the_readmes_snippet_runs_with_torch_and_einops_alone(unpacked, tmp_path):
    # Link those two and their own requirements into a folder, and start Python without site-packages.
    pending, linked = {"torch", "einops"}, set()
    while pending:
        linked.add(name := pending.pop())
        distribution = metadata.distribution(name)
        pending |= requirements(distribution) - linked
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (tmp_path / top).exists():
                (tmp_path / top).symlink_to(distribution.locate_file(top))
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    code = f"""
import importlib.util, sys
sys.path += {[str(unpacked), str(tmp_path)]}
assert importlib.util.find_spec("numpy") is None
{snippet}
from axialformer import collate, to_grid
print(collate([to_grid([0.5, 1.5], ["a", "b"], [[1], [2]])]).x.flatten().tolist())
"""
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-X", "utf8", "-c", code], cwd=tmp_path)
    assert printed.decode().splitlines()[-1] == "[1.0, 0.0, 0.0, 2.0]"
