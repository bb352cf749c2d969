import pytest
from matplotlib.figure import Figure

import shardwise as sw
from shardwise import nn, scripting


def stats(served, dropped):
    return nn.MoEStats(sw.tensor(1.0), sw.tensor(served), sw.tensor(dropped), sw.tensor(0.0))


def test_batches_add_up_in_the_table_and_the_plot():
    load = scripting.ExpertLoad()
    load.update([stats([1, 2], 1), stats([0, 0], 0)])
    load.update([stats([0, 3], 1), stats([0, 0], 0)])
    assert str(load).splitlines() == [
        "load per expert",
        "  layer 0:  12.5%  62.5%   dropped 25.0%",
        "  layer 1:   0.0%   0.0%   dropped 0.0%",
    ]
    load.plot(axes := Figure().subplots())
    assert [bar.get_height() for bar in axes.patches] == [12.5, 62.5, 25, 0, 0, 0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "1", "dropped"]


def test_misuse():
    load = scripting.ExpertLoad()
    with pytest.raises(ValueError, match="needs an update first"):
        load.plot(None)
    load.update([stats([1, 2], 0)])
    with pytest.raises(ValueError, match="differ from before"):
        load.update([stats([1, 2], 0)] * 2)
