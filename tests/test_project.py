"""The layering of the package, a light import, and the examples in the manual."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxlik as jl

ROOT = Path(__file__).parents[1]
LAYERS = ["errors", "render", "engine", "inference", "model", "data", "fitting", "selection", "study"]
LAYERS += ["plots", "report", "cli"]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_imports_only_those_above_it(layer):
    files = [*(ROOT / "jaxlik").glob(f"{layer}.py"), *(ROOT / "jaxlik" / layer).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    names = [f"{x.module}.{alias.name}" for x in nodes if isinstance(x, ast.ImportFrom) for alias in x.names]
    names += [alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names]
    imported = {name.split(".")[1] for name in names if name.startswith("jaxlik.")}
    assert files and not imported & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_import_loads_no_heavy_library():
    heavy = [
        "formulaic",
        "matplotlib",
        "optax",
        "pandas",
        "pyarrow",
        "pydantic",
        "scipy.special",
        "scipy.stats",
        "typer",
    ]
    code = f"import sys, jaxlik; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_report_is_the_function_even_after_its_module_is_imported():
    assert importlib.import_module("jaxlik.report").report is jl.report


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
@pytest.mark.slow
def test_the_examples_run_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    scope = {"__name__": "example"}
    try:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            exec(compile(block, page.name, "exec"), scope)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert len(scope) > 2


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in jl.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("(?s)```.*?```", "", page.read_text(encoding="utf-8"))
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (
                anchor
            )


def test_import_leaves_the_garbage_collector_alone():
    code = """
import gc, jax
calls = []
for name in ["enable", "disable", "freeze", "unfreeze", "set_threshold"]:
    setattr(gc, name, lambda *arguments, name=name: calls.append(name))
import jaxlik
print(calls)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(("short", "name"), [("families", "normal"), ("oracle", "certify"), ("special", "betaln")])
def test_a_short_name_is_a_module_of_its_own(short, name):
    module = importlib.import_module(f"jaxlik.{short}")
    assert module is getattr(jl, short) and module.__spec__.name == f"jaxlik.{short}"
    assert name in module.__all__ and callable(getattr(module, name))
