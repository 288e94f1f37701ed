"""Saving over a model never loses it."""

from pathlib import Path

import pytest
from networks import make_dense_network

import sparsedeploy as sd
from sparsedeploy.network.backup import save_with_backup


def test_the_old_model_has_a_visible_name_after_every_rename(tmp_path, monkeypatch):
    path, rename, visible = tmp_path / "model.json", Path.replace, []
    sd.save(make_dense_network(0, [2, 2])[0], path)
    old = path.read_bytes()

    def record_replace(source, target):
        rename(source, target)
        visible.append(old in [entry.read_bytes() for entry in tmp_path.glob("model*.json")])

    monkeypatch.setattr(Path, "replace", record_replace)
    assert (
        save_with_backup(make_dense_network(1, [2, 2])[0], path).read_bytes()
        == old
        != path.read_bytes()
    )
    assert set(visible) == {True}


def test_a_model_that_cannot_be_saved_changes_nothing(tmp_path):
    path = tmp_path / "model.json"
    for seed in range(2):
        save_with_backup(make_dense_network(seed, [2, 2])[0], path)
    before = {entry: entry.read_bytes() for entry in tmp_path.iterdir()}
    network = make_dense_network(2, [2, 2])[0]
    network.training["n_samples"] = float("nan")
    with pytest.raises(ValueError, match="JSON"):
        save_with_backup(network, path)
    assert {entry: entry.read_bytes() for entry in tmp_path.iterdir()} == before
