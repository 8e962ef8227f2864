"""What each plot draws, and the report that holds them."""

import base64
import io
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy import stats

import jaxlik as jl
from jaxlik.selection.display import beside_first

rng = np.random.default_rng(0)
X, HOSTILE = rng.normal(size=240), ["$\\bad{$", "<script>alert(1)</script>", "東京\x1b"]
DATA = {"x": X, "y": 1 + X + rng.laplace(size=240), "count": rng.poisson(3, 240), "site": np.resize(HOSTILE, 240)}
DATA["y"][17], DATA["y"][3] = 25, np.nan
LINE = jl.families.normal("y ~ x")
pytestmark = pytest.mark.filterwarnings("ignore::jaxlik.DataWarning", "ignore:Glyph")


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def fit():
    return jl.fit(LINE, DATA)


@pytest.fixture(scope="module")
def selection():
    return jl.select(jl.subsets(jl.families.normal("y ~ x + site")), DATA)


def segments(collection):
    return np.array(collection.get_segments())[:, :, 0]


def test_the_density_is_the_average_of_the_rows_own(fit, ax):
    points, heights = jl.plots.densities(fit, ax=ax).lines[0].get_data()
    expected = stats.norm.pdf(points[:, None], fit.predict(), fit.params["scale"]).mean(axis=1)
    np.testing.assert_allclose(heights, expected, rtol=1e-9)
    assert points.max() < 25 and "not shown" in ax.get_xlabel()


def test_counts_get_a_bar_each_and_frequencies_count(ax):
    frequency = 1 + (DATA["count"] > 3)
    fit = jl.fit(jl.families.poisson("count"), DATA, frequency=frequency)
    points, masses = jl.plots.densities(fit, ax=ax).lines[0].get_data()
    np.testing.assert_allclose(masses, stats.poisson.pmf(points, fit.estimate[0]))
    shares = np.bincount(DATA["count"], frequency) / frequency.sum()
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares)


def test_coefficients_show_both_intervals(fit, ax):
    robust, _, plain, _ = jl.plots.coefficients(fit, common=True, ax=ax).collections
    np.testing.assert_allclose(segments(robust), fit.confint())
    np.testing.assert_allclose(segments(plain), fit.confint(kind="model"))


def test_the_ranking_has_the_errors_of_the_differences(selection, ax):
    ends, table = segments(jl.plots.ranking(selection, ax=ax).collections[0]), selection.differences()
    np.testing.assert_allclose(ends[:, 1], table.delta + 1.959964 * table.se, atol=1e-4)


def test_residuals_are_sorted_against_normal_quantiles(fit, ax):
    points = jl.plots.residuals(fit, ax=ax).collections[1].get_offsets()
    np.testing.assert_allclose(points[:, 1], np.sort(fit.residuals()))


def test_influence_names_the_outlier_by_its_place_in_the_data(fit, ax):
    assert jl.plots.influence(fit, ax=ax).texts[0].get_text() == "17"


def test_the_profile_crosses_its_cutoff_at_the_interval(fit, ax):
    curve, _, cutoff = jl.plots.profile(fit, "scale", ax=ax).lines
    values, heights = curve.get_data()
    ends = fit.confint(method="profile")[-1]
    np.testing.assert_allclose(np.interp(ends, values, heights), cutoff.get_ydata(), rtol=0.02)


def test_labels_from_data_are_never_mathematics(ax):
    with rc_context({"text.usetex": True}):
        jl.plots.estimates(jl.fit_many(LINE, DATA, by="site"), "loc.x", ax=ax)
    ax.figure.savefig(io.BytesIO())
    assert "\\$\\bad{\\$" in [label.get_text() for label in ax.get_yticklabels()]


def test_a_wrong_request_says_what_is_wrong(fit, selection):
    for draw, words in [
        (lambda: jl.plots.profile(fit, "scal"), "Did you mean 'scale'"),
        (lambda: jl.plots.residuals(fit, against="xx"), "Did you mean 'x'"),
        (lambda: jl.plots.coefficients(selection), "selection.best"),
        (lambda: jl.plots.coefficients(selection, ["scale"]), "selection.best"),
        (lambda: jl.plots.ranking(fit), "takes a Selection"),
    ]:
        with pytest.raises(jl.InputError, match=words):
            draw()


def test_long_labels_are_spelt_against_the_first():
    terms = "income + np.log(age + 1) + region + children"
    labels = [f"t: {terms}", f"t: {terms} + sex", "normal: income + region + children", "t: 1"]
    assert beside_first(labels) == ["t: best", "t: best + sex", "normal: best - np.log(age + 1)", "t: 1"]
    assert beside_first(["a + b", "a"]) == ["a + b", "a"]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_the_report_is_self_contained_and_data_stay_text(tmp_path):
    chosen = jl.select(jl.subsets(jl.families.normal("y ~ x + site"), keep="site"), DATA)
    jl.report(chosen, tmp_path / "r.html", title="<b>Title")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    tags = Tags(page).found
    assert not {"script", "link", "a", "b"} & {tag for tag, _ in tags} and "\x1b" not in page
    assert "&lt;script&gt;" in page and "Not drawn" not in page and "http" not in page.replace("http-equiv", "")
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 7
    for source in sources:
        picture = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert not [node for node in picture.iter() if node.tag.endswith("script")]


def test_the_report_says_why_a_plot_is_missing(tmp_path):
    model = jl.Model(lambda y, loc: -0.5 * (y - loc) ** 2, loc=jl.real())
    jl.report(jl.fit(model, DATA), tmp_path / "r.html")
    assert re.search("Not drawn: Quantile residuals.*logcdf", (tmp_path / "r.html").read_text(encoding="utf-8"))


def test_a_failed_fit_and_a_missing_matplotlib_still_give_a_report(fit, tmp_path, monkeypatch):
    with pytest.warns(jl.FitWarning):
        failed = jl.fit(LINE, DATA | {"y": np.where(np.isnan(DATA["y"]), np.nan, X)})
    jl.report(failed, tmp_path / "failed.html")
    assert 'class="alarm"' in (tmp_path / "failed.html").read_text(encoding="utf-8")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    jl.report(fit, tmp_path / "plain.html")
    page = (tmp_path / "plain.html").read_text(encoding="utf-8")
    assert "need matplotlib" in page and "robust se" in page and "<img" not in page
