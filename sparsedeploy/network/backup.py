"""Overwriting a model file, with a backup named STEM.previous.json."""

import shutil
from pathlib import Path

from sparsedeploy import files
from sparsedeploy.network.file import check_model_path, save
from sparsedeploy.network.model import Network


def check_output_path(path: Path) -> None:
    """Refuse now what `save_with_backup` would refuse after the work of training."""
    check_model_path(path)
    if path.exists():
        check_model_path(_get_backup_path(path))


def save_with_backup(network: Network, path: Path) -> Path | None:
    """Save the model, and return the backup's path if a model was overwritten."""
    check_output_path(path)
    if not (path.exists() and path.stat().st_size):
        save(network, path)
        return None
    # The backup is renamed first, so the old model survives an interruption at any point.
    with (
        files.replace_atomically(path) as new_path,
        files.replace_atomically(_get_backup_path(path)) as backup_path,
    ):
        save(network, new_path)
        shutil.copy2(path, backup_path)
    return _get_backup_path(path)


def _get_backup_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.previous.json")
