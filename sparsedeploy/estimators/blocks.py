"""The roles of columns: covariates, and blocks such as genes and clinical markers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import require
from sparsedeploy.estimators.validation import build_column_mask

OTHER_BLOCK = "other"  # The block of the columns that no named block holds.
MAX_ROWS = 2000  # For measuring importance.


@dataclass(frozen=True, eq=False)
class ColumnRoles:
    """The mask of the covariates, or None, and the masks of blocks that partition the columns."""

    covariates: Array | None = None
    blocks: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def from_columns(
        cls, names: tuple[str, ...], covariates: Any, blocks: Mapping[str, Any] | None
    ) -> ColumnRoles:
        """Build from columns that are given by name, by index or as masks."""
        covariate_mask = build_column_mask("covariates", covariates, names)
        masks = {
            str(name): build_column_mask(f"block {name!r}", columns, names)
            for name, columns in (blocks or {}).items()
        }
        if masks:
            counts = np.sum(list(masks.values()), axis=0)
            require(counts.max() <= 1, f"column {names[counts.argmax()]!r} is in two blocks")
            if not counts.all():
                masks[OTHER_BLOCK] = masks.get(OTHER_BLOCK, False) | (counts == 0)
        return cls(covariate_mask if covariate_mask.any() else None, masks)

    def select_columns(self, columns: Array) -> ColumnRoles:
        covariates = None if self.covariates is None else self.covariates[columns]
        return ColumnRoles(covariates, {name: mask[columns] for name, mask in self.blocks.items()})

    def select_top_columns(self, relevance: Array, count: int) -> Array:
        """Return the covariates and the `count` most relevant columns, split among the blocks."""
        selected = np.zeros(len(relevance), dtype=bool)
        for mask in self.blocks.values() or [~selected]:
            order = np.argsort(-relevance[mask], kind="stable")
            selected[np.flatnonzero(mask)[order[: count // max(len(self.blocks), 1)]]] = True
        return np.flatnonzero(selected if self.covariates is None else selected | self.covariates)


def compute_block_importance(
    model: Callable[[Array], Array], rows: Array, blocks: Mapping[str, Array]
) -> dict[str, float]:
    """Return each block's fraction of the mean squared output change when it is set to its mean.

    `rows` are standardised. For a linear model that change is the variance of the block's part of
    the prediction. Several outputs count equally.
    """
    if not blocks:
        return {}
    rows = rows[:: 1 + len(rows) // MAX_ROWS]
    outputs = model(rows)
    output_std = np.where(np.ptp(outputs, axis=0) > 0, outputs.std(axis=0), np.inf)
    changes = {
        name: float(np.square((model(rows * ~mask) - outputs) / output_std).sum())
        for name, mask in blocks.items()
    }
    return {name: change / (sum(changes.values()) or 1) for name, change in changes.items()}
