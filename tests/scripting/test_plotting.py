import pytest
from support.helpers import RANK

from shardwise import scripting

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    ("options", "lines"),
    [({}, [[[1, 5], [2, 4]]]), ({"last_step": 9, "val_loss": 3}, [[[8, 5], [9, 4]], [[0, 3], [1, 3]]])],
)
def test_rank_0_draws_each_loss_at_its_step(monkeypatch, options, lines):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path: drawn.extend(figure.axes))
    for path in (None, "run.svg"):
        scripting.plot_run(path, [5, 4], **options)
    assert [[line.get_xydata().tolist() for line in axes.lines] for axes in drawn] == ([lines] if RANK == 0 else [])
