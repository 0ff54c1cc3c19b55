"""The excerpt of its training data that a model keeps, for warm starts and for exponents."""

from typing import Any

import numpy as np

from jaxchaos.core.components import component
from jaxchaos.dynamics.identification.dataset import MAX_SELECTION_ROWS, WARM_UP_ROWS, Dataset

_MATCH_ROWS = 12


@component
class ReferenceData:
    """Standardised rows of the training data, with their gaps filled.

    Attributes:
        outputs: (rows, outputs).
        controls: (rows, inputs).
        ages: (rows,), the index of each row in its contiguous segment, as a float.
    """

    outputs: Any
    controls: Any
    ages: Any

    @classmethod
    def from_dataset(cls, dataset: Dataset, dtype: Any) -> "ReferenceData":
        rows = np.arange(len(dataset.ages))
        if len(rows) > MAX_SELECTION_ROWS:
            segments = [segment for fold in dataset.select_subset().folds for segment in fold]
            rows = np.concatenate(segments)[:MAX_SELECTION_ROWS]
        indices = np.arange(len(rows))
        is_first = (np.diff(rows, prepend=-2) > 1) | (dataset.ages[rows] == 0)
        ages = indices - np.maximum.accumulate(np.where(is_first, indices, 0))
        arrays = dataset.filled_outputs[rows], dataset.controls[rows], ages
        return cls(*(x.astype(dtype) for x in arrays))

    def find_settled_rows(self, xp: Any) -> Any:
        """Return a mask of the rows that are far enough into their segment to start a run."""
        ages = xp.asarray(self.ages)
        return ages >= xp.minimum(WARM_UP_ROWS, ages.max()) / 2

    def find_warm_up(self, outputs: Any, controls: Any, xp: Any) -> tuple[Any, Any, Any]:
        """Return outputs, controls and `is_first` for `WARM_UP_ROWS` rows before a short history.

        They precede the rows that best match the start of the history, and the outputs are shifted
        to join it without a jump. A readout is accurate only on the states that the data reach,
        which a reservoir that starts from zero takes many rows to approach. `xp` is `numpy` or
        `jax.numpy`.
        """
        signals = xp.concatenate([xp.asarray(self.outputs), xp.asarray(self.controls)], 1)
        target, ages = xp.concatenate([outputs, controls], 1)[:_MATCH_ROWS], xp.asarray(self.ages)
        count = len(ages) - len(target)
        distances = 0
        for offset, row in enumerate(target):
            differences = signals[offset : offset + count] - row[None]
            distances += (xp.where(xp.isnan(differences), 0, differences) ** 2).sum(1)
        match = xp.argmin(xp.where(self.find_settled_rows(xp)[:count], distances, xp.inf))
        rows = xp.maximum(match + xp.arange(-WARM_UP_ROWS, 0), 0)
        size = outputs.shape[1]
        shift = outputs[0] - signals[match, :size]
        shifted = signals[rows, :size] + xp.where(xp.isnan(shift), 0, shift)[None]
        return shifted, signals[rows, size:], ages[rows] == 0
