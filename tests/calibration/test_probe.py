import pytest
from small_networks import cnn, normal, statistics_of


def test_one_batch_at_a_time_gives_the_same_statistics(monkeypatch):
    def noises():
        found = statistics_of(cnn(width=32), normal(8, 3, 12, 12)).plain
        return {value.name: variant.histogram.best[1] for value, variant in found.items()}

    together = noises()
    monkeypatch.setattr("edge8.calibration.statistics.probe.MOST_ELEMENTS", 0)
    assert noises() == pytest.approx(together, rel=1e-3)
