import numpy as np
import pytest

from edge8.exporters.plan.encoding import Encoding


@pytest.mark.parametrize("bits", [8, 16])
def test_an_encoding_holds_its_range_and_an_exact_zero(bits):
    random = np.random.default_rng(0)
    ends = random.standard_normal((300, 2)) * 10.0 ** random.integers(-6, 6, (300, 2))
    for low, high in np.sort(ends).tolist():
        encoding = Encoding.covering(low, high, bits)
        values = np.linspace(low, high, 50)
        assert np.abs(encoding.round(values) - values).max() <= 0.51 * encoding.scale
        assert encoding.round(0.0) == 0
        assert encoding.scale <= 2.02 * max(-low, high) / (2**bits - 1)


def test_values_beyond_the_range_saturate():
    encoding = Encoding.covering(-1, 3)
    assert encoding.encode([-np.inf, -9, 9, np.inf]).tolist() == [-128, -128, 127, 127]


def test_a_constant_of_zeros_has_a_usable_scale():
    assert Encoding.of_constant(np.zeros(3)).scale > 1e-6
