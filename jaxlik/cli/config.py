"""What a job may say. Flags and config files both become a `Config`."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from jaxlik.errors import InputError, did_you_mean

Item = TypeVar("Item")


def _located(text: str, info: ValidationInfo) -> str:
    return str((info.context or Path()) / Path(text).expanduser())


def _code(text: str, info: ValidationInfo) -> str:
    source, _, name = text.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"write 'file.py:name', not {text!r}")
    return f"{_located(source, info)}:{name}" if source.endswith(".py") else text


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


def _short_for(key: str) -> BeforeValidator:
    """Let a plain value stand for a table with that one key."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


File = Annotated[str, AfterValidator(_located)]
Code = Annotated[str, AfterValidator(_code)]
OneOrMore = Annotated[list[Item], BeforeValidator(_listed)]
Switch = Annotated[Item | None, BeforeValidator(_switch)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            for key in (key for key in given if key not in cls.model_fields):
                if cls is not Config and key in Config.model_fields:
                    raise ValueError(f"the key {key!r} belongs at the top of the file, before any [section]")
                raise ValueError(f"there is no key {key!r}. {did_you_mean(key, cls.model_fields)}")
        return given

    def given(self, *names: str) -> dict[str, Any]:
        """The keys that were set, or those among `names`. The library's defaults stand for the rest."""
        return {key: value for key, value in self if key in self.model_fields_set and (not names or key in names)}


class Keywords(Section):
    """A section whose other keys go, as they are, to a function of the library."""

    model_config = pydantic.ConfigDict(extra="allow")


class Reading(Section):
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None
    last_row: int | None = None
    missing: OneOrMore[str | int | float] = []
    factors: OneOrMore[str] = []


class Censoring(Section):
    left: str | None = None
    right: str | None = None
    upper: str | None = None


class Truncation(Section):
    lower: float | str | None = None
    upper: float | str | None = None


class Models(Section):
    """One or more models that share a formula and wrappers."""

    family: OneOrMore[str] = []
    model: OneOrMore[Code] = []
    formula: str | None = None
    parameters: dict[str, str | float | list[float]] = {}
    link: str | None = None
    trials: str | int | None = None
    censored: Censoring | None = None
    truncated: Truncation | None = None
    subsets: Switch[Keywords] = None


class Entry(Models):
    name: str | None = None


class Test(Keywords):
    term: OneOrMore[str]
    adjust: Literal["bh", "by", "holm"] = "bh"
    out: File | None = None


class Predict(Keywords):
    file: File
    out: File | None = None
    average: bool = False
    read: Reading = Reading()


class Study(Keywords):
    truth: Code | None = None
    regressors: Code | None = None
    function: Code | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.truth is None) == (self.function is None):
            raise ValueError("give either truth or function")
        return self


class Config(Models):
    title: str | None = None
    task: Literal["fit", "select"] | None = None
    data: File | None = None
    arguments: dict[str, Any] = {}
    read: Reading = Reading()
    models: list[Entry] = []

    by: OneOrMore[str] = []
    weights: str | None = None
    frequency: str | None = None
    cluster: str | None = None
    lags: int | None = None
    missing: str = "drop"
    init: dict[str, float | list[float]] | None = None
    starts: int | None = None
    seed: int = 0
    device: str | None = None

    criterion: str | dict[str, float] = "auto"
    folds: int = 10
    search: Switch[Keywords] = None
    test: Annotated[Test, _short_for("term")] | None = None
    predict: Annotated[Predict, _short_for("file")] | None = None
    certificate: Switch[Keywords] = None
    study: Study | None = None

    out: File | None = None
    ranking: File | None = None
    report: File | None = None
    top: Annotated[int, Field(ge=1)] = 10

    @model_validator(mode="after")
    def _is_one_job(self) -> Self:
        if self.study is not None:
            for key in self.given("data", "by", "weights", "frequency", "test", "predict", "certificate", "ranking"):
                raise ValueError(f"a study draws its own samples, so the key {key!r} does not apply")
        if self.data is None and self.study is None:
            raise ValueError("the key 'data' is missing: name a data file, or 'file.py:function'")
        return self

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that `fit`, `fit_many` and `select` share."""
        return self.given("weights", "frequency", "cluster", "lags", "missing", "init", "starts", "seed", "device")

    @property
    def outputs(self) -> list[str]:
        """The files to write."""
        own = [section.out for section in (self.test, self.predict) if section is not None]
        return [name for name in (self.out, self.ranking, *own, self.report) if name is not None]

    @property
    def entries(self) -> list[Entry]:
        """The models of the top level and of each [[models]] table, which takes the top level's keys as defaults."""
        shared = self.given(*Models.model_fields.keys() - {"family", "model"})
        own = [self.given("family", "model")] if self.family or self.model or not self.models else []
        return [Entry.model_construct(**shared | one) for one in own + [entry.given() for entry in self.models]]


def validated(given: Mapping[str, Any], folder: Path | None = None) -> Config:
    """The config, with its paths taken from `folder`."""
    try:
        return Config.model_validate(dict(given), context=folder)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = _place(given, first["loc"])
        if first["type"] == "missing":
            problem = f"the key {first['loc'][-1]!r} is missing"
        elif first["type"] == "value_error":
            problem = str(first["ctx"]["error"])
        elif first["type"] == "model_type":
            problem = f"expected a table of keys, not {first['input']!r}"
        else:
            problem = f"{first['msg'][0].lower()}{first['msg'][1:]}, not {first['input']!r}"
        raise InputError(f"{place}: " * bool(place) + problem + "." * (problem[-1] not in ".?")) from None


def _place(value: Any, location: tuple[int | str, ...]) -> str:
    """An error's location, without the steps that pydantic adds for the members of a union."""
    place = ""
    for step in location:
        if isinstance(value, Mapping) and step in value:
            place, value = f"{place}.{step}", value[step]
        elif isinstance(value, list) and isinstance(step, int):
            place, value = f"{place}[{step + 1}]", value[step]
    return place.lstrip(".")


def read_config(path: Path) -> Config:
    try:
        return validated(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except FileNotFoundError:
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*.toml")))
        raise InputError(f"There is no config {path}. {hint}".strip()) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path.name} is not a TOML config in UTF-8: {error}.") from None
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None
