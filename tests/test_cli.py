"""The commands, run in this process as a user would run them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest

import jaxlik as jl
from jaxlik.cli import about, afterwards, commands, main
from jaxlik.cli.config import Entry, read_config, validated
from jaxlik.cli.flags import FLAGS, as_keys
from jaxlik.cli.models import families_for
from jaxlik.data.tables import as_column

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
MODEL = jl.families.poisson("y ~ x")
FIT = "fit data.csv 'y ~ x' --family poisson"
TOP = 'data = "data.csv"\nformula = "y ~ x"\n'


def sample(n=240, seed=0):
    rng = np.random.default_rng(seed)
    x, site = rng.normal(size=n).round(3), np.resize(["east", "north", "west"], n)
    y = rng.poisson(np.exp(0.5 + 0.6 * x * (site != "west")))
    return pd.DataFrame({"y": y, "x": x, "site": site, "w": rng.integers(1, 4, n), "unit": np.arange(n) // 6})


DATA = sample()


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code in (0, 3), self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "use_cache", lambda: None)
    DATA.to_csv("data.csv", index=False)

    def run(line, config=None):
        if config is not None:
            Path("job.toml").write_text(config, encoding="utf-8")
        return Run(main(shlex.split(line)), *capsys.readouterr())

    return run


def test_json_has_the_attributes_of_the_fit_and_a_config_gives_the_same(run):
    found, fit = run(f"{FIT} --json").json, jl.fit(MODEL, DATA)
    for name in ("names", "status", "ok", "n", "k"):
        assert found[name] == getattr(fit, name)
    for name in ("estimate", "loglik", "tic", "aic", "bic", "effective_params"):
        np.testing.assert_allclose(found[name], getattr(fit, name))
    assert run("run job.toml --json", TOP + 'family = "poisson"').json == found


@pytest.mark.parametrize("option, value", [("cluster", "unit"), ("weights", "w"), ("frequency", "w"), ("lags", 3)])
def test_sampling_flags_reach_the_fit(run, option, value):
    found = run(f"{FIT} --{option} {value} --json").json
    np.testing.assert_allclose(found["se"], jl.fit(MODEL, DATA, **{option: value}).se())


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_is_a_key_of_a_config(name):
    flag = FLAGS[name][1]
    value = {int: 2, bool: True, str: "a.py:b"}.get(flag.kind, ["df=4"] if name == "parameter" else ["a.py:b"])
    config = validated({"data": "d.csv", **as_keys({"predict": "new.csv", "test": ["x"], name: value})})
    assert flag.key.split(".")[0] in config.model_fields_set


def test_parameters_and_wrappers_build_the_model(run):
    data = DATA.assign(y=DATA.y + 1, capped=(DATA.y > 4) * 1)
    data.to_csv("data.csv", index=False)
    flags = "--family weibull --parameter shape=1.5 --censored-right capped --truncated-lower 0.5"
    found = run(f"fit data.csv 'y ~ x + offset(np.log(w))' {flags} --json").json
    model = jl.families.weibull("y ~ x + offset(np.log(w))", shape=jl.fixed(1.5))
    expected = jl.fit(jl.censored(jl.truncated(model, lower=0.5), right="capped"), data)
    assert found["loglik"] == pytest.approx(expected.loglik)


def test_paths_in_a_config_are_relative_to_it_and_flags_to_the_shell(run, monkeypatch):
    Path("job.toml").write_text(TOP + 'family = "poisson"\nout = "own.parquet"', encoding="utf-8")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run("run ../job.toml").code == run("run ../job.toml --out here.json").code == 0
    assert pd.read_parquet("../own.parquet").name.tolist() == pd.read_json("here.json").name.tolist()


def test_an_untrustworthy_fit_is_printed_and_has_its_own_exit_code(run):
    DATA.assign(y=0).to_csv("data.csv", index=False)
    found = run(f"{FIT} --json")
    assert (found.code, found.json["ok"], found.json["se"]) == (3, False, [None, None])
    assert found.err.startswith("warning: ") and found.json["warnings"]


@pytest.mark.parametrize(
    "line, words",
    [
        ("fit data.csv 'y ~ sit' --family poisson", "Did you mean 'site'?"),
        ("fit data.csv 'y ~ x' --family poison", "Did you mean 'poisson'?"),
        ("fit dta.csv y --family poisson", "Did you mean 'data.csv'?"),
        (f"{FIT} --by sites", "Did you mean 'site'?"),
        (f"{FIT} --famly normal", "--family"),
        (f"{FIT} --family normal", "use select"),
        (f"{FIT} --parameter man=2", "Did you mean 'mean'?"),
        (f"{FIT} --link probit", "--link applies only"),
        (f"{FIT} --lags many", "--lags"),
        (f"{FIT} --device tpu", "no device"),
        (f"{FIT} --out data.csv", "also reads it"),
        (f"{FIT} --out no/such.csv", "no folder"),
        (f"{FIT} --report r.pdf", ".html"),
        (f"{FIT} --predictions p.csv", "--predict"),
        (f"{FIT} --test z", "'z'"),
        ("fit data.csv y", "--family"),
        ("fit data.csv --family poisson", "needs a formula"),
        ("fit data.csv 'y ~ x +* w' --family poisson", "formula"),
        ("fit data.csv x --family poisson", "whole number"),
        ("fit data.csv y --family binomial", "--trials"),
        ("fit data.csv --model absent.py:model", "no file"),
        ("fit data.csv --model absent.py", "file.py:name"),
        ("select data.csv y --family poisson --family poisson", "Two models"),
        ("select data.csv y --family poisson --criterion tik", "Did you mean 'tic'?"),
        ("select data.csv yy", "Did you mean 'y'?"),
        ("run data.csv", "not a TOML config"),
        ("run absent.toml", "no config"),
        ("fits", "fit"),
    ],
)
def test_a_mistake_gets_one_line(run, line, words):
    found = run(line)
    assert (found.code, found.out, found.err.count("\n")) == (2, "", 1)
    assert words in found.err


@pytest.mark.parametrize(
    "text, words",
    [
        ('famly = "poisson"', "Did you mean 'family'?"),
        ('lags = "3"', "lags: input should be a valid integer"),
        ('[read]\nseperator = ";"', "read: there is no key 'seperator'. Did you mean 'separator'?"),
        ('[[models]]\nfamily = "poisson"\nby = "site"', "models[1]: the key 'by' belongs at the top"),
        ('family = "poisson"\nsubsets = { max_term = 1 }', "Did you mean 'max_terms'?"),
        ('family = "poisson"\ntest = { term = "x", metod = "lr" }', "Did you mean 'method'?"),
        ('[predict]\nout = "p.csv"', "'file' is missing"),
        ('[study]\ntruth = "a.py:b"', "'data' does not apply"),
        ("family = ", "line 3"),
    ],
)
def test_a_mistake_in_a_config_is_located(run, text, words):
    found = run("run job.toml", TOP + text + "\n")
    assert (found.code, found.err.count("\n")) == (2, 1) and words in found.err


@pytest.mark.parametrize(
    "source, words",
    [
        ("model = (", "own.py, line 1: SyntaxError"),
        ("\nmodel = undefined", "own.py, line 2: NameError"),
        ("modell = 1", "Did you mean 'modell'?"),
        ("def model(y, rate): ...", "jl.Model(model"),
        ("import jaxlik as jl\ndef f(y, a):\n  return y.typo\nmodel = jl.Model(f, a=jl.real())", "typo"),
    ],
)
def test_a_mistake_in_the_users_python_gets_one_line(run, source, words):
    Path("own.py").write_text(source, encoding="utf-8")
    found = run("fit data.csv --model own.py:model")
    assert (found.code, found.err.count("\n")) == (2, 1) and words in found.err


def test_a_doubt_about_a_file_names_its_flag_and_only_used_columns_matter(run):
    DATA.assign(w=["?", *DATA.w[1:]]).to_csv("data.csv", index=False)
    assert run(FIT).code == 0
    assert "--missing" in run(f"{FIT} --weights w").err
    assert "`missing`" in run("run job.toml", TOP + 'family = "poisson"\nweights = "w"').err


def test_a_factor_with_a_level_for_each_row_is_refused(run):
    DATA.assign(name=[f"person {i}" for i in DATA.index]).to_csv("data.csv", index=False)
    found = run("fit data.csv 'y ~ .' --family poisson")
    assert found.code == 2 and "name" in found.err


def test_nothing_in_a_file_is_code_or_markup(run):
    name = "__import__('os').mkdir('ran')"
    sites = DATA.site.map({"east": "\x1b[2J[red]", "north": "=1+1", "west": "<i>$\\bad$"})
    DATA[["y"]].assign(**{name: DATA.x, "site": sites}).to_csv("data.csv", index=False)
    found = run("fit data.csv 'y ~ .' --family poisson --by site --out out.csv")
    assert found.code == 0 and name in found.out and not Path("ran").exists()
    assert "\x1b" not in found.out + found.err and "[red]" in found.out
    assert '"\'=1+1"' in Path("out.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "values, some, none",
    [
        ([0, 3, 9], {"poisson", "zero_inflated_poisson"}, {"normal", "binomial", "bernoulli", "ordinal"}),
        ([0.5, 3.0], {"gamma", "normal", "pareto"}, {"beta", "poisson", "multivariate_normal"}),
        ([0.2, 0.7], {"beta", "weibull"}, {"bernoulli"}),
        ([-1, 2], {"student_t"}, {"gamma", "poisson"}),
        ([True, False], {"bernoulli"}, {"poisson"}),
        (["a", "b", "c"], {"categorical"}, {"bernoulli"}),
    ],
)
def test_the_families_tried_are_those_whose_support_fits(values, some, none):
    found = set(families_for(Entry(), as_column(np.array(values), "y")))
    assert some <= found and not none & found


def test_each_row_is_predicted_and_each_group_tested_by_its_own_winner(run, monkeypatch):
    monkeypatch.setattr(afterwards, "_CELLS", 8)
    new = pd.DataFrame({"x": [1.0, 1.0, np.nan, 1.0, 2.0], "site": ["west", "east", "east", "south", "north"]})
    new.to_csv("new.csv", index=False)
    found = run("select data.csv 'y ~ x' --family poisson --subsets --by site --test x --predict new.csv --json").json
    best = jl.select(jl.subsets(MODEL), DATA, by="site").best
    assert found["winners"] == {"east": "x", "north": "x", "west": "1"}
    expected = [best[site].predict({"x": np.array([x])})[0] for x, site in [(1, "west"), (1, "east"), (2, "north")]]
    predicted = [row["prediction"] for row in found["predict"]]
    assert predicted[2:4] == [None, None] and predicted[:2] + predicted[4:] == pytest.approx(expected)
    pvalues = {row["key"]: row["pvalue"] for row in found["test"]}
    assert pvalues["west"] is None and pvalues["east"] == pytest.approx(best["east"].test("x").pvalue)


def test_a_chance_is_named_for_its_level_and_a_failed_prediction_keeps_the_fit(run):
    DATA.assign(y=np.where(DATA.y > 1, "yes", "no")).to_csv("data.csv", index=False)
    Path("new.csv").write_text("x\n2.5\n", encoding="utf-8")
    line = "fit data.csv 'y ~ x' --family bernoulli --predict new.csv --out fit.csv"
    assert run(f"{line} --json").json["predict"][0]["prediction[yes]"] > 0.7
    Path("fit.csv").unlink()
    Path("new.csv").write_text("z\n2.5\n", encoding="utf-8")
    found = run(line)
    assert found.code == 2 and "new.csv" in found.err and Path("fit.csv").exists()


def test_a_function_makes_the_data_and_its_matrices(run):
    Path("make.py").write_text(
        "import numpy as np\n"
        "def genes(count):\n"
        "    rng = np.random.default_rng(0)\n"
        "    return {'x': rng.normal(size=80)}, {'y': rng.poisson(3, (count, 80))}\n",
        encoding="utf-8",
    )
    Path("new.csv").write_text("x\n0.5\n1.5\n", encoding="utf-8")
    job = 'data = "make.py:genes"\narguments.count = 3\nformula = "y ~ x"\nfamily = "poisson"\ntest = "x"\n'
    found = run("run job.toml --json", job + 'predict = { file = "new.csv", p = [0.1, 0.9] }').json
    assert found["keys"] == [0, 1, 2] and all(row["adjusted"] >= row["pvalue"] for row in found["test"])
    assert len(found["predict"]) == 6 and all(row["prediction[0]"] < row["prediction[1]"] for row in found["predict"])


def test_a_study_runs_from_a_config(run):
    Path("truth.py").write_text(
        "def draw(rng, n):\n    return {'y': rng.negative_binomial(2, 0.3, n)}\n", encoding="utf-8"
    )
    study = '[study]\ntruth = "truth.py:draw"\nsizes = 60\nreplicates = 100\npopulation = 2000\ncriteria = "tic"\n'
    job = f'formula = "y"\nfamily = "poisson"\nout = "s.csv"\nreport = "s.html"\n{study}kinds = ["sandwich", "model"]'
    coverage = {
        row["kind"]: row["coverage"] for row in run("run job.toml --json", job).json["study"]["Study"]["coverage"]
    }
    assert coverage["model"] < 0.85 < coverage["sandwich"]
    assert (
        "coverage" in set(pd.read_csv("s.csv").table) and Path("s.html").read_text(encoding="utf-8").count("<img") == 2
    )


def test_a_study_may_be_a_function_that_returns_tables(run):
    Path("own.py").write_text(
        "import pandas as pd\ndef tables(n):\n    return {'Sizes': pd.DataFrame({'n': [n]})}", encoding="utf-8"
    )
    job = 'out = "s.csv"\n[study]\nfunction = "own.py:tables"\nn = 7'
    assert run("run job.toml --json", job).json["study"] == {"Sizes": [{"n": 7}]}
    assert "7" in run("run job.toml").out and pd.read_csv("s.csv").n.tolist() == [7]


def test_a_folder_of_parquet_files_gives_the_fit_of_its_rows(run):
    DATA.to_parquet("pieces", partition_cols=["site"])
    found = run("fit pieces 'y ~ x' --family poisson --json").json
    np.testing.assert_allclose(found["estimate"], jl.fit(MODEL, DATA).estimate, atol=1e-6)


def test_an_export_with_25_covariates_becomes_a_model_and_predictions(run):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({f"x{j}": rng.normal(size=300).round(3) for j in range(23)})
    table["größe m²"], table["zone"] = rng.uniform(1, 3, 300).round(2), rng.choice(["None", "1", "Süd", "Ost"], 300)
    table["net cost"] = (2 * table.x3 + 3 * table["größe m²"] + 2 * (table.zone == "1") + rng.normal(size=300)).round(2)
    table.loc[:4, "x9"] = np.nan
    table.to_csv("export.csv", sep=";", decimal=",", na_rep="n/a", index=False, encoding="utf-8-sig")
    new = table[table.zone == "1"].head(3).drop(columns="net cost").assign(id=["007", "008", "009"], note="1,234")
    new.to_csv("new.csv", sep=";", decimal=",", index=False)

    line = "select export.csv '`net cost` ~ .' --family normal --criterion bic"
    assert "--search" in run(f"{line} --subsets").err
    found = run(f"{line} --search --predict new.csv --predictions out.parquet")
    assert found.code == 0 and "5 of 300 rows" in found.err and "robust se" in found.out
    predicted = pd.read_parquet("out.parquet")
    assert predicted.id.tolist() == ["007", "008", "009"]
    np.testing.assert_allclose(predicted.prediction, 2 * new.x3 + 3 * new["größe m²"] + 2, atol=0.5)


@pytest.fixture
def small_configs(run):
    shutil.copytree(ROOT / "configs", "configs")
    pd.read_csv("configs/randhie.csv").sample(500, random_state=0).to_csv("configs/randhie.csv", index=False)


EXAMPLES = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", "").splitlines()


@pytest.mark.parametrize("line", [*EXAMPLES, *(f"jaxlik run configs/{x}.toml" for x in ("quickstart", "own_density"))])
@pytest.mark.slow
def test_the_examples_run(run, small_configs, line):
    found = run(line.removeprefix("jaxlik "))
    assert found.code == 0 and found.out, found.err


def test_every_config_in_the_manual_and_the_folder_is_valid():
    assert all(validated(tomllib.loads(text)) for text in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL))
    assert all(map(read_config, (ROOT / "configs").glob("*.toml")))


def test_families_lists_them_all(run):
    assert set(run("families --json").json) == set(jl.families.__all__)
    assert re.search(r"gamma +positive +mean, shape", run("families").out)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has an accelerator")
def test_info_says_when_a_gpu_cannot_be_used(run, monkeypatch):
    monkeypatch.setattr(about, "_DRIVERS", {"driver": "NVIDIA"})
    assert run("info --json").json["problem"] is None
    Path("driver").touch()
    assert "JAX cannot use it" in run("info").out


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("opened", ["shared", "shared/cache"])
def test_a_cache_that_others_can_write_or_replace_is_refused(tmp_path, opened):
    (tmp_path / "shared/cache").mkdir(parents=True, mode=0o700)
    (tmp_path / opened).chmod(0o777)
    with pytest.raises(jl.InputError, match="Other users"):
        jl.use_cache(tmp_path / "shared/cache")


def test_a_new_process_fills_a_private_cache_and_survives_an_ascii_terminal(run, tmp_path):
    DATA.rename(columns={"x": "âge"}).drop(columns=["site", "w", "unit"]).to_csv("data.csv", index=False)
    settings = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    settings |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONIOENCODING": "ascii"}
    line = [sys.executable, "-m", "jaxlik", "fit", "data.csv", "y ~ .", "--family", "poisson"]
    assert "mean.\\xe2ge" in subprocess.check_output(line, env=settings, text=True)
    folder = tmp_path / "cache/jaxlik"
    assert any(folder.iterdir()) and (os.name != "posix" or folder.stat().st_mode & 0o077 == 0)
