import re

import pytest

from tests.support import buffers


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (buffers.ROOT / page).read_text(), re.DOTALL)


def test_the_code_in_the_readme_runs(capsys):
    for code in code_in("README.md"):
        exec(code, {})
    assert re.fullmatch(r"loss \d+\.\d+ with 2\d\d frames\n400 frames\n", capsys.readouterr().out)


@pytest.mark.slow
def test_the_code_on_data_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(code_in("docs/data.md")), names)
    assert buffers.same_bits(
        names["loaded"].read(599)[0]["observation"], names["items"]["observation"][1, -1]
    )


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    code = "".join(code_in("docs/tutorial.md")).replace("STEPS = 20_000", "STEPS = 50")
    output = buffers.python("-c", code, cwd=tmp_path, TF_USE_LEGACY_KERAS=None)
    assert 1000 < int(re.search(r"with (\d+) windows to draw", output)[1]) < 4 * 300
