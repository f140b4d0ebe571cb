"""The exponential and the activations, on vectors."""

from sidebranch_kernels.numba_ops.vectors import Tile, fma, inline, low_bits_as_exponent, maximum, where

LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23 + 127  # Adding this to x leaves round(x) plus the exponent's bias in the lowest bits.


@inline
def exp2(x: Tile) -> Tile:
    """Returns 2^x for x up to 100, to a relative 2e-7. The result is 0 below -100, because denormals are slow."""
    whole = x + _ROUNDER
    f = x - (whole - _ROUNDER)
    series = fma(fma(fma(1.32647272e-3, f, 9.67151264e-3), f, 5.55073374e-2), f, 2.40222421e-1)
    series = fma(fma(series, f, 6.93146978e-1), f, 1.0)  # a minimax fit of 2^f, for f in [-1/2, 1/2]
    return where(x < -100.0, 0.0, series * low_bits_as_exponent(whole))


@inline
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp2(-LOG2_E * maximum(-69.0, x)))


@inline
def gate(x: Tile, is_gelu: int) -> Tile:
    """Returns SiLU, or GELU in its tanh form."""
    return x * sigmoid(x * fma(0.071354816 * x, x, 1.5957691) if is_gelu else x)


@inline
def gelu(x: Tile) -> Tile:
    """Returns x Φ(x), with formula 7.1.26 of Abramowitz and Stegun for erfc, which is within 1.5e-7."""
    t = 1.0 / fma(0.3275911 * 0.5**0.5, maximum(x, -1.0 * x), 1.0)
    series = fma(t, fma(t, fma(t, fma(t, 1.061405429, -1.453152027), 1.421413741), -0.284496736), 0.254829592)
    tail = 0.5 * t * series * exp2(-0.5 * LOG2_E * x * x)
    return x * where(x < 0.0, tail, 1.0 - tail)


@inline
def capped(x: Tile, cap: float) -> Tile:
    """Returns cap tanh(x / cap). Near 0, 2 sigmoid(2x) - 1 loses digits that the cap magnifies, so a series serves."""
    x = x * (1 / cap)
    square = x * x
    series = fma(square, fma(square, fma(square, 62 / 2835, -17 / 315), 2 / 15), -1 / 3)
    return cap * where(square < 1 / 16, fma(x * square, series, x), 2.0 * sigmoid(2.0 * x) - 1.0)
