"""Draw quickstart.png, from the job in configs/quickstart.toml."""

import tomllib
from pathlib import Path

from matplotlib import pyplot

import jaxlik as jl

here = Path(__file__).parent
configs = here.parents[1] / "configs"
job = tomllib.loads((configs / "quickstart.toml").read_text(encoding="utf-8"))
candidates = {name: jl.subsets(getattr(jl.families, name)(job["formula"])) for name in job["family"]}
selection = jl.select(candidates, jl.read_table(configs / job["data"]), criterion=job["criterion"])

figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
jl.plots.densities(selection, ax=left).set_xlabel("doctor visits")
slopes = [name for name in selection.best.names if name.startswith("mean.") and name != "mean.Intercept"]
jl.plots.coefficients(selection.best, slopes, ax=right)
figure.savefig(here / "quickstart.png", dpi=110)
