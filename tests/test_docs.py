"""Every example in the README, the docs and the docstrings runs."""

import doctest
import re
from pathlib import Path

import pytest
import torch

from axialformer import blocks, cross_attention, encodings, pairs, self_attention, tables, windows

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page.name, "exec"), {})


@pytest.mark.parametrize(
    "module", [blocks, cross_attention, encodings, pairs, self_attention, tables, windows]
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert attempted
    assert not failed
