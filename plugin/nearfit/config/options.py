"""How a setting is declared, and how flags, variables and the config file become its value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple, TypeVar, dataclass_transform, get_args

from nearfit.config import values
from nearfit.model.errors import NearfitError, closest, quote

SWITCH = "[true|false]"

_Settings = TypeVar("_Settings")


class Option(NamedTuple):
    default: str
    metavar: str
    parse: Callable[[str], object]
    help: str


def directory(default: str, help: str) -> Option:
    return Option(default, "DIR", values.path, help)


def one_of(*words: str, help: str) -> Option:
    return Option(words[0], "|".join(words), values.choice(*words), help)


def switch(default: str, help: str) -> Option:
    return Option(default, SWITCH, values.switch, help)


@dataclass_transform(frozen_default=True)
def settings_part(kind: type[_Settings]) -> type[_Settings]:
    """For a class that only lends its fields to others. Generating methods for it would slow each start."""
    return dataclass(frozen=True, init=False, repr=False, eq=False)(kind)


def options_of(kind: type) -> Mapping[str, Option]:
    """Returns the options of a settings class and its bases, by flag name."""
    return {field.name.replace("_", "-"): get_args(field.type)[1] for field in fields(kind)}


def variable(key: str) -> str:
    return "NEARFIT_" + key.upper().replace("-", "_")


def load(
    kind: type[_Settings],
    flags: Mapping[str, str],
    environ: Mapping[str, str],
    config: str | None = None,
    defaults: Mapping[str, str] | None = None,
) -> _Settings:
    """A flag wins over a variable, and a variable over the config file."""
    options = options_of(kind)
    config = config or environ.get(variable("config"))
    from_file = _read_file(Path(config), options, getattr(kind, "command", "node")) if config else {}
    parsed = {}
    for key, option in options.items():
        name = key.replace("-", "_")
        sources = [
            (f"--{key}", flags.get(key)),
            (variable(key), environ.get(variable(key)) or None),
            (f"{config}: {key}", from_file.get(key)),
            (key, (defaults or {}).get(name, option.default)),
        ]
        origin, text = next((origin, text) for origin, text in sources if text is not None)
        try:
            parsed[name] = option.parse(text)
        except NearfitError as error:
            raise NearfitError(f"{origin}: {error}") from None
    return kind(**parsed)


def _read_file(path: Path, options: Mapping[str, Option], command: str) -> dict[str, str]:
    from nearfit.config.file import read_config

    found = read_config(path)
    for key in found:
        if key not in options:
            meant = closest(key, options)
            fix = (
                f"Did you mean {meant}?"
                if meant
                else f"The keys are the flags of 'nearfit {command} --help'."
            )
            raise NearfitError(f"{path}: the key {quote(key)} is unknown. {fix}")
    return found
