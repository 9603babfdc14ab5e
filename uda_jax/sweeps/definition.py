"""What a sweep covers, from its file's `get_sweep()` and from the flags, which take precedence."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from uda_jax.errors import InputError, unknown
from uda_jax.evaluation.validation import VALIDATORS
from uda_jax.settings.config_files import load_config_and_sweep, parsed
from uda_jax.settings.defaults import base_config
from uda_jax.settings.keys import Values, flatten
from uda_jax.tasks.domains import domain_name, domains_of

_AXIS_OF = {"method": "methods", "seed": "seeds", "data.source": "tasks", "data.target": "tasks"}
_EXAMPLES = {
    "tasks": ["amazon:webcam", ("photos/studio", "photos/field")],
    "methods": ["source_only", "scda"],
    "seeds": [0, 1, 2],
    "vary": {"scda.temperature": [1, 10]},
    "choose": "class_ami",
    "published": "scda_table3",
}


class Task(NamedTuple):
    source: str
    target: str


@dataclasses.dataclass(frozen=True)
class Sweep:
    config: str  # The value of --config.
    overrides: dict[str, str]
    shared: Values  # What the config and the overrides set.
    tasks: list[Task]
    methods: dict[str, Values]  # The settings of each row of the table, by the row's label.
    seeds: list[int]
    vary: dict[str, list[object]]
    choose: str
    published: str  # Empty, unless the sweep stands for one of the papers' tables.


def load_sweep(config: str, overrides: dict[str, str], flags: Mapping[str, Any]) -> Sweep:
    """In `flags`, `tasks`, `methods`, `seeds` and `vary` are lists of words, and `choose` is one. Any may be None."""
    overrides = {"train.report": "False", "train.baseline": "False"} | overrides
    loaded, in_file = load_config_and_sweep(config, overrides)
    shared = flatten(loaded)
    values = flatten(base_config()) | shared
    _check_shape(in_file)
    given = in_file | {name: value for name, value in flags.items() if value is not None}
    if flags.get("vary"):
        given["vary"] = dict(map(_varied, flags["vary"]))
    for key in overrides:
        if _AXIS_OF.get(key) in given or key in given.get("vary", {}):
            raise InputError(
                f"The sweep sets {key} for each run. Use --{_AXIS_OF.get(key, 'vary')}, not --config.{key}."
            )

    methods = given.get("methods", [values["method"]])
    if not isinstance(methods, Mapping):
        rows = in_file["methods"] if isinstance(in_file.get("methods"), Mapping) else {}
        names = (word if word in rows else word.lower() for word in _words(methods))
        methods = {name: rows.get(name, {"method": name}) for name in names}
    seeds = given.get("seeds", [values["seed"]] if "seed" in overrides else range(3))
    choose = given.get("choose", "class_ami").lower()
    if choose not in VALIDATORS:
        raise unknown("validator in --choose:", choose, VALIDATORS)
    for key in (*given.get("vary", {}), *(key for row in methods.values() for key in row if key != "method")):
        if key in _AXIS_OF:
            raise InputError(f"{key} follows from the sweep's {_AXIS_OF[key]}. Set those instead.")
    return Sweep(
        config=config,
        overrides=overrides,
        shared=shared,
        tasks=_tasks(given.get("tasks", [(values["data.source"], values["data.target"])]), values["data.dataset"]),
        methods={label: {key: parsed(key, str(value)) for key, value in row.items()} for label, row in methods.items()},
        seeds=_distinct("seed", _words(seeds)),
        vary={key: _distinct(key, tried) for key, tried in given.get("vary", {}).items()},
        choose=choose,
        published=given.get("published", ""),
    )


def _check_shape(sweep: object) -> None:
    def is_list(value: object) -> bool:
        return isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0

    def maps_text_to(value: object, fits: Callable[[object], bool]) -> bool:
        return isinstance(value, dict) and bool(value) and all(isinstance(k, str) and fits(v) for k, v in value.items())

    if not isinstance(sweep, dict):
        raise InputError(f"get_sweep() returned {sweep!r}. Return a dictionary, such as {_EXAMPLES}.")
    for name, value in sweep.items():
        if name not in _EXAMPLES:
            raise unknown("key in get_sweep():", str(name), _EXAMPLES)
        fits = {
            "methods": is_list(value) or maps_text_to(value, lambda row: isinstance(row, dict)),
            "vary": maps_text_to(value, is_list),
            "choose": isinstance(value, str),
            "published": isinstance(value, str),
        }
        if not fits.get(name, is_list(value)):
            raise InputError(f"get_sweep() has {value!r} for {name}. Give something like {_EXAMPLES[name]!r}.")


def _words(items: Iterable[object]) -> list[str]:
    """Flags may separate them with spaces or with commas."""
    if not (words := [word.strip() for item in items for word in str(item).split(",") if word.strip()]):
        raise InputError("One of --methods, --seeds and --vary has no value. Give one or more, or leave the flag out.")
    return words


def _distinct(key: str, values: Iterable[object]) -> list[Any]:
    return list(dict.fromkeys(parsed(key, str(value)) for value in values))


def _varied(flag: str) -> tuple[str, list[str]]:
    key, equals, values = flag.partition("=")
    if not equals:
        raise InputError(f"--vary is {flag!r}. Give a key and its values, such as --vary=scda.temperature=1,10.")
    return key.strip().removeprefix("config."), _words([values])


def _tasks(items: Iterable[object], dataset: str) -> list[Task]:
    pairs: list[object] = []
    for item in items:
        if not isinstance(item, str):
            pairs.append(item)
        elif item.lower() == "all" and domains_of(dataset):
            pairs += itertools.permutations(domains_of(dataset), 2)
        else:  # With one colon, the commas separate several sources.
            pairs += [task.split(":") for task in (_words([item]) if item.count(":") > 1 else [item])]
    tasks = []
    for pair in pairs:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and all(pair)):
            raise InputError(
                f"Cannot read the task {pair!r}. Give SOURCE:TARGET, or for a benchmark, all. Where a path has a "
                "colon, set data.source and data.target, or give pairs in get_sweep()."
            )
        source, target = map(str, pair)
        if domains_of(dataset):
            source = ",".join(domain_name(dataset, "the tasks", name) for name in source.split(","))
            target = domain_name(dataset, "the tasks", target)
        tasks.append(Task(source, target))
    return list(dict.fromkeys(tasks))
