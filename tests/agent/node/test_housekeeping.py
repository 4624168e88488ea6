import os
import time

import pytest

from baton_agent.models.files import quietly
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_agent.node.housekeeping import DAY_S, tidy

MIB = 2**20


@pytest.fixture
def locate(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_STATE", str(tmp_path))
    return StateFolder.locate


def leave(root, name, days_ago, size_bytes=1):
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size_bytes)
    for each in (path, path.parent):
        os.utime(each, (time.time() - days_ago * DAY_S,) * 2)
    return path


def test_ten_years_of_leavings_are_cut_down_to_the_latest(locate, tmp_path):
    state = locate()
    kinds = {
        "kernels/products_{:032x}": (8 * MIB, 16),
        "rentals/logs/vast-{:06x}/node.log": (100 * MIB, 10),
        "set-aside/before-rollback-{}/kept.json": (1, 10),
        "set-aside/before-restore-{}/api-key": (1, 120),
        "set-aside/format-{}/api-key": (1, 120),
        "scratch/verify-{}/model": (1, 1),
        ".baton-draft-{}": (1, 1),
        "models/.downloads/model{}/part": (1, 3),
        "models/.staging/model{}/part": (1, 0),
    }
    left = {
        kind: [leave(tmp_path, kind.format(month), 30 * month + 1, size_bytes) for month in range(120)]
        for kind, (size_bytes, _) in kinds.items()
    }
    tidy(state, time.time())
    for kind, (_, count) in kinds.items():
        assert [path for path in left[kind] if path.exists()] == left[kind][:count], kind


def test_what_is_in_use_or_may_be_anothers_stays(locate, tmp_path):
    paths = [leave(tmp_path, "scratch/thesis.tex", 1000)]
    state = locate()
    with Store(state.models).changing("Slow", quietly):
        paths += [leave(tmp_path, f"models/{kind}/slow/part", 1000) for kind in (".staging", ".downloads")]
        tidy(state, time.time())
        assert all(path.exists() for path in paths)
