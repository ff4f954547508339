import re

from tests.support import buffers


def test_the_code_in_the_readme_runs(capsys):
    readme = (buffers.ROOT / "README.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", readme, re.DOTALL):
        exec(code, {})
    assert re.fullmatch(r"loss \d+\.\d+ with 2\d\d frames\n400 frames\n", capsys.readouterr().out)
