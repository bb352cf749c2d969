import re

from launching import ROOT, succeeds


def test_the_readme_script_learns_the_same_on_one_rank_and_on_three():
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    alone, together = ([float(loss) for loss in succeeds("-c", script, ranks=n).stdout.split()] for n in (None, 3))
    assert all(abs(a - b) <= 1e-3 for a, b in zip(alone, together, strict=True))
    assert alone[-1] < alone[0] / 3
