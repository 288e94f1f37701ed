"""Simulated users, and adaptive models trained on them."""

from functools import cache

import numpy as np
import pandas as pd

import sparsedeploy as sd
from sparsedeploy.datasets.gestures import build_gesture_tables

CLASSES = ["a", "b", "c", "d"]
COLUMN_COUNT = 7


def make_user(random, row_count=30, user_deviation=1.2, new_class=None):
    """Rows of each class with unit noise, around means that differ between users."""
    means = 3 * np.eye(len(CLASSES), COLUMN_COUNT)
    means = np.vstack([means, np.full((int(bool(new_class)), COLUMN_COUNT), -6)])
    means += random.normal(0, user_deviation, means.shape)
    y = np.tile(np.arange(len(means)), row_count)
    X = pd.DataFrame(means[y] + random.normal(size=(len(y), COLUMN_COUNT))).add_prefix("v")
    return X, pd.Series(np.array([*CLASSES, new_class])[y], name="y", dtype=str)


def make_users(user_count, **settings):
    random = np.random.default_rng(0)
    tables, labels = zip(*(make_user(random, **settings) for _ in range(user_count)), strict=True)
    X, y = (pd.concat(parts, ignore_index=True) for parts in (tables, labels))
    return X, y, np.arange(user_count).repeat(len(labels[0]))


@cache
def train_table_model():
    return sd.search(
        *make_users(30), adaptive=True, spare_classes=2, transform="none", random_state=0
    )


@cache
def train_stream_model():
    tables = build_gesture_tables()
    table = tables["gestures"]
    network = sd.search(
        table.filter(like="emg"),
        table["gesture"],
        table["subject"],
        recordings=table["recording"],
        window=50,
        folds=2,
        adaptive=True,
        spare_classes=1,
        random_state=0,
    )
    return network, tables
