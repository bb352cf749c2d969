import io
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise._estimate.dry_run import FakeTransport
from shardwise._estimate.machine import Machine
from shardwise.core import placeholder
from shardwise.dist import Tiling
from shardwise.dist.runtime.world import use_transport


def blank(shape, placements, **sizes):
    with use_transport(FakeTransport(0, int(sw.prod(list(sizes.values()))), Machine())):
        return placeholder(Tiling.placed(sw.init_mesh(**sizes), shape, placements, sw.FLOATS[0]), sw.FLOATS[0])


def drawn(x):
    sw.visualize(x, file=(text := io.StringIO()))
    return text.getvalue()


def test_a_matrix_on_two_axes():
    expected = """\
float32[5, 6] as [Shard(dim=1), Shard(dim=0)] on a=2, b=2
            dim 1 0:3   dim 1 3:6
          +-----------+-----------+
dim 0 0:3 |   rank 0  |   rank 2  |
          +-----------+-----------+
dim 0 3:5 |   rank 1  |   rank 3  |
          +-----------+-----------+
"""
    assert drawn(blank((5, 6), [Shard(1), Shard(0)], a=2, b=2)) == expected


def test_replicas_sums_and_empty_shards():
    text = drawn(blank((2,), [Shard(0), Partial(), Replicate()], a=3, b=2, c=2))
    assert "| ranks 0-3 | ranks 4-7 |" in text and "terms along b\nempty on ranks 8-11" in text
    assert "| rank 0 |" in drawn(sw.tensor(1.0)) and "empty on rank 0" in drawn(sw.ones((0, 2)))


def test_three_split_dimensions_make_several_grids():
    text = drawn(blank((2, 7, 2, 2), [Shard(0), Shard(2), Shard(3)], a=2, b=2, c=2))
    second = text[text.index("dim 3 1:2") :]
    assert [word for word in second.split() if word.isdigit() and f"rank {word} " in second][-1] == "7"
    assert all(f"rank {rank} " in second for rank in (1, 3, 5, 7)) and "rank 0" not in second


def test_a_large_mesh_stays_small():
    lines = drawn(blank((64, 64), [Replicate(), Shard(0), Shard(1)], a=16, b=16, c=16)).splitlines()
    assert len(lines) < 20 and "dim 0 60:64" in lines[-2] and "16 ranks: 255, 511, ..." in lines[-2]


def test_a_notebook_gets_a_table_and_names_stay_text(monkeypatch):
    shown, x = [], blank((4,), [Shard(0), Partial()], **{"<b>": 2, "\x1b[2J&": 1})
    assert "\x1b" not in drawn(x)
    ipython = SimpleNamespace(get_ipython=object, display=SimpleNamespace(display=shown.append))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    sw.visualize(x)
    page = ElementTree.fromstring(f"<div>{shown[0]._repr_html_().replace(chr(27), '')}</div>")
    assert [cell.text for cell in page.iter("td")][-2:] == ["rank 0", "rank 1"] and page.find(".//b") is None


def test_only_tensors():
    with pytest.raises(TypeError, match=r"visualize\(\[1\]\): it takes a Tensor"):
        sw.visualize([1])
