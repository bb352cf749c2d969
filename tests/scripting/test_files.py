"""Texts, corpora, outputs and logs."""

import json
import os
import zlib

import numpy as np
import pytest
from support.helpers import RANK, on_rank_0

from shardwise import scripting


def test_text_as_people_save_it(tmp_path):
    (path := tmp_path / "text").write_bytes("\ufeffnaïve\r\nline\r\n".encode())
    assert scripting.read_text(path) == "naïve\nline\n"


@pytest.mark.parametrize("read", [scripting.read_text, lambda path: scripting.Corpus(path, 1)])
def test_what_cannot_be_read(tmp_path, fails, read):
    os.mkfifo(tmp_path / "pipe")
    for name, words in {"absent": "No such file", "pipe": "not a regular file", ".": "not a regular file"}.items():
        with fails(words):
            read(tmp_path / name)


def test_text_in_another_encoding(tmp_path, fails):
    (path := tmp_path / "text").write_bytes(b"\xef\xbb\xbfso\r\n" + "naïve".encode("latin-1"))
    with fails("is not UTF-8 in line 2"):
        scripting.read_text(path)


def counting(folder, length, context, seed=0):
    (folder / "text").write_bytes(bytes(range(length)))
    return scripting.Corpus(folder / "text", context, seed)


@pytest.mark.parametrize(
    ("length", "shapes"), [(40, [(1, 4)]), (100, [(2, 4), (1, 4)]), (115, [(2, 4), (1, 4), (1, 3)])]
)
def test_validation_has_each_byte_of_the_last_tenth_as_a_target_once(tmp_path, length, shapes):
    batches = counting(tmp_path, length, context=3).validation_batches(2)
    assert [batch.shape for batch in batches] == shapes
    assert [byte for batch in batches for byte in batch[:, 1:].flat] == [*range(length * 9 // 10 + 1, length)]


def test_random_batches_cover_the_training_text_and_nothing_else(tmp_path):
    corpus = counting(tmp_path, 40, context=3)
    assert {*map(tuple, corpus.random_batch(1000).tolist())} == {tuple(range(i, i + 4)) for i in range(33)}
    assert corpus.checksum == zlib.crc32(bytes(range(36)))


def test_batches_follow_the_seed_or_a_saved_state(tmp_path):
    corpus, same, other = (counting(tmp_path, 200, 3, seed) for seed in (1, 1, 2))
    assert corpus.random_batch(5).tolist() == same.random_batch(5).tolist() != other.random_batch(5).tolist()
    other.load_state_dict(json.loads(json.dumps(corpus.state_dict())))
    np.testing.assert_array_equal(other.random_batch(5), corpus.random_batch(5))


def test_the_default_corpus_and_those_that_are_too_short(tmp_path, fails):
    assert b"assert" in scripting.Corpus(None, 64).training.tobytes()
    for length, words in {0: "is empty", 39: "too short: it has 39 bytes, and needs 40"}.items():
        with fails(words):
            counting(tmp_path, length, context=3)
    with pytest.raises(ValueError, match="context must be a positive"):
        scripting.Corpus(None, 0)


def test_checking_an_output_changes_nothing(tmp_path):
    (tmp_path / "old.PNG").write_text("earlier")
    for path in (None, tmp_path / "old.PNG", tmp_path / "new.png"):
        scripting.check_output("--plot", path, keep=[None, tmp_path / "other"], suffixes=[".Png"])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.PNG": "earlier"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("plot.txt", "must end in one of .png, .svg"),
        ("linked.png", "would overwrite"),
        ("folder.png/../log.png", "would overwrite"),
        ("folder.png", "cannot write"),
        ("absent/plot.png", "cannot write"),
        ("text/plot.png", "cannot write"),
        pytest.param("x" * 300 + ".png", "cannot write", id="long"),
    ],
)
def test_an_unusable_output(tmp_path, fails, name, words):
    (tmp_path / "text").touch()
    (tmp_path / "linked.png").hardlink_to(tmp_path / "text")
    (tmp_path / "folder.png").mkdir()
    keep = tmp_path / "text", tmp_path / "log.png"
    with fails(words):
        scripting.check_output("--plot", tmp_path / name, keep=keep, suffixes=[".png", ".svg"])


@pytest.mark.ranks
def test_rank_0_writes_the_log_a_line_at_a_time(shared_folder, fails):
    on_rank_0(lambda: (shared_folder / "log").write_text('{"step": 0}\n'))
    with scripting.JsonLog(shared_folder / "log") as log, scripting.JsonLog(None) as nowhere:
        log.write(step=1, rank=RANK)
        nowhere.write(step=1)
        assert on_rank_0((shared_folder / "log").read_text) == '{"step": 1, "rank": 0}\n'
    with fails("cannot write"):
        scripting.JsonLog(shared_folder / "absent" / "log")


def test_a_resumed_log_keeps_the_steps_that_are_done(tmp_path):
    earlier = b'\xef\xbb\xbf{"step": 1}\r\n\xff\n[]\n{"loss": 5, "step": 2}\n{"step": 3}\n{"val_loss": 1}\n{"step": 1'
    (tmp_path / "log").write_bytes(earlier)
    for name in ("log", "new"):
        with scripting.JsonLog(tmp_path / name, steps_done=2) as log:
            log.write(step=3, loss=4)
    assert (tmp_path / "log").read_bytes() == b'{"step": 1}\n{"loss": 5, "step": 2}\n{"step": 3, "loss": 4}\n'
    assert (tmp_path / "new").read_bytes() == b'{"step": 3, "loss": 4}\n'


def test_a_resumed_log_keeps_the_lines_without_a_step_that_came_before_the_checkpoint(tmp_path):
    lines = [{"seed": 1}, {"step": 1}, {"val_loss": 2.5}, {"step": 2}, {"step": 3}, {"val_loss": 1.5}]
    with scripting.JsonLog(tmp_path / "log") as log:
        for values in lines:
            log.write(**values)
    with scripting.JsonLog(tmp_path / "log", steps_done=2) as log:
        log.write(loss=np.float32(0.5))
    assert [*map(json.loads, (tmp_path / "log").read_text().splitlines())] == [*lines[:4], {"loss": 0.5}]


def test_an_output_that_is_spelt_as_a_folder(tmp_path, fails):
    with fails("cannot write"):
        scripting.check_output("--log", f"{tmp_path}/new/")
