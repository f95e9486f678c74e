"""Student's t. scipy has it too, but importing that takes a tenth of a recommendation's time."""

import functools
import math

import numpy as np

_HALVINGS = 60


@functools.lru_cache(256)
def student_t(freedom: int, outside: float) -> float:
    """Return the t beyond which, on its two sides together, lies this share of the distribution.

    With t = sqrt(freedom) / tan(angle), the density is proportional to sin(angle) ** (freedom - 1). Its integral is
    found a term at a time, as in Abramowitz and Stegun, 26.7.3 and 26.7.4.
    """
    powers = np.arange(freedom % 2, freedom - 1, 2)
    factors = np.cumprod(np.append(1, (powers[1:] - 1) / powers[1:]))[: len(powers)]

    def inside(angle: float) -> float:
        series = math.cos(angle) * float(factors @ math.sin(angle) ** powers)
        return 1 - (angle - series) / (math.pi / 2) if freedom % 2 else series

    low, high = 0.0, math.pi / 2
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if inside(middle) > 1 - outside else (low, middle)
    return math.sqrt(freedom) / math.tan(low)
