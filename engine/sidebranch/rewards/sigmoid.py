"""The logistic function, in a form that neither overflows nor rounds a small probability to 0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    probabilities: NDArray[Any] = np.exp(-np.logaddexp(0, -logits))
    return probabilities
