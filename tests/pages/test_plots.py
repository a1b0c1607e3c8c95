"""The plots that pages share."""

from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sooner.pages import plots
from sooner.pages.axes import NUMBER, SECONDS, Axis

MARKUP = '<script>alert("x")</script>'


@pytest.mark.parametrize(
    ("plot", "xs"), [(plots.bars, [MARKUP, "b"]), (plots.lines, [0, 1]), (plots.areas, [0, 1])]
)
def test_names_in_a_plot_stay_text(plot, xs):
    figure = ElementTree.fromstring(plot(MARKUP, xs, {MARKUP: [1, 2], "other": [None, 0]}))
    assert figure.find(".//script") is None
    assert figure.findtext(".//li") == MARKUP


@pytest.mark.parametrize("plot", [plots.bars, plots.lines, plots.areas])
def test_a_plot_without_values_says_so(plot):
    assert "Nothing to plot" in plot("Waits", [], {"queued": []})


def test_stacked_bars_lie_end_to_end():
    figure = ElementTree.fromstring(plots.bars("", ["g"], {"a": [1], "b": [3]}, stacked=True))
    spans = [(bar.get("x"), bar.get("width")) for bar in figure.iter("rect")]
    assert spans == [("0.0%", "25.0%"), ("25.0%", "75.0%")]


@settings(derandomize=True)
@given(st.floats(1e-6, 1e9), st.sampled_from([NUMBER, SECONDS]))
def test_an_axis_holds_its_values_under_a_few_ticks(top, unit):
    axis = Axis.from_zero([top], unit)
    assert 40 <= axis.place(top) <= 100
    assert 2 <= len(axis.ticks()) <= 6
