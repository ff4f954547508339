"""Finds the code blocks of the manual."""

import re

from tests.support import processes


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (processes.ROOT / page).read_text(), re.DOTALL)
