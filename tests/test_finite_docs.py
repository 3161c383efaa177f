import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["finite.md", "logs.md"])
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    examples = re.findall("```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) == 2
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, {})
