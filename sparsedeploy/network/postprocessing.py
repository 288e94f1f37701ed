"""Postprocessors, whose state spans the windows of one recording."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.network.preprocessing.windows import Windows
from sparsedeploy.network.recordings import find_recording_edges

MAX_VOTE_WINDOWS = 255  # The C counts the votes of each class in a uint8_t.


class Postprocessor(ABC):
    """A frozen dataclass whose fields are serialized under its `TAG`. `Network.infer` applies it.

    Its state restarts wherever `recordings` changes. It may filter the features of consecutive
    windows, or their decisions; by default both are unchanged.
    """

    TAG: ClassVar[str]

    @abstractmethod
    def check_fit(self, class_count: int) -> None:
        """Raise InputError unless it applies to a head with `class_count` classes."""

    def track_features(self, windows: Windows, X: Array, recordings: Array | None) -> Array:
        return windows(X)

    def filter_decisions(self, decisions: Array, recordings: Array | None = None) -> Array:
        return decisions


@dataclass(frozen=True)
class MajorityVote(Postprocessor):
    """The most frequent class among the last `window_count` windows.

    A tie keeps the previous result if that is among the tied classes, and else takes the first.
    """

    TAG = "majority_vote"

    window_count: int

    def __post_init__(self) -> None:
        require(
            1 <= self.window_count <= MAX_VOTE_WINDOWS,
            f"--smooth must be from 1 to {MAX_VOTE_WINDOWS} windows, not {self.window_count}",
        )

    def check_fit(self, class_count: int) -> None:
        require(class_count, "a majority vote needs classes, but the model is a regression")

    def filter_decisions(self, decisions: Array, recordings: Array | None = None) -> Array:
        winners, class_count = [], int(decisions.max(initial=0)) + 1
        for start, stop in pairwise(find_recording_edges(len(decisions), recordings)):
            votes, winner, recent = [0] * class_count, 0, deque[int]()
            for newest in decisions[start:stop].tolist():
                if len(recent) == self.window_count:
                    votes[recent.popleft()] -= 1
                recent.append(newest)
                votes[newest] += 1
                winner = winner if votes[winner] == max(votes) else votes.index(max(votes))
                winners.append(winner)
        return np.array(winners, dtype=int)
