"""tanh(x) in float32, for other kernels to call. libdevice's tanh is missing from Triton's interpreter."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Uses a Taylor series near 0, where 2 sigmoid(2x) - 1 loses digits that a large soft cap would magnify."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 1 / 16, series, 2 * tl.sigmoid(2 * x) - 1)
