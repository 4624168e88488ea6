import os

import pytest

from baton_build.cache import KEPT_PER_STAGE, cached, tree_digest


def test_a_stage_runs_once_for_each_key():
    filled = []
    folders = [cached("stage", key, filled.append) for key in ("a", "b", "a")]
    assert filled == folders[:2]
    assert folders[0] == folders[2] != folders[1]


def test_an_interrupted_stage_starts_again_from_nothing():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("stage", "a", interrupted)
    folder = cached("stage", "a", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_the_result_used_longest_ago_makes_room():
    folders = [cached("stage", str(number), lambda _: None) for number in range(KEPT_PER_STAGE)]
    for number, folder in enumerate(folders):
        os.utime(folder.with_suffix(".complete"), (number, number))
    cached("stage", "0", lambda _: None)
    cached("stage", "new", lambda _: None)
    assert [folder for folder in folders if not folder.exists()] == [folders[1]]


def test_a_trees_digest_follows_its_names_and_contents_but_not_its_times(tmp_path):
    file = tmp_path / "a.py"
    file.write_text("one")
    first = tree_digest(tmp_path)
    os.utime(file, (0, 0))
    assert tree_digest(tmp_path) == first
    file.write_text("two")
    second = tree_digest(tmp_path)
    file.rename(tmp_path / "b.py")
    assert len({first, second, tree_digest(tmp_path)}) == 3
