"""Measures unknown classes, rare classes and calibration, and prints a Markdown table.

    python benchmarks/field_data.py unknown --workdir=runs/field --data=data --backbone=siglip_base

`--data` is as for real_shifts.py. Target labels only build the cases, answer `to_label.csv` and score, except in the
columns named oracle. Each task is measured with the numbers that were fitted without its dataset.
"""

import numpy as np
from real_shifts import OFFICE, PAIRS, dataset_of, name_of
from shift_cases import Case, nearly_one_class, ten_to_one, without_every_third_class
from shift_features import Bench, Finished
from shift_tables import Figures, Tables, measure
from sklearn.metrics import roc_auc_score

from uda_jax.feature_space.arrays import one_hot, unit
from uda_jax.feature_space.linear import Probe

SHARED = [
    "back_pack",
    "bike",
    "calculator",
    "headphones",
    "keyboard",
    "laptop_computer",
    "monitor",
    "mouse",
    "mug",
    "projector",
]
WITH_MANY_CLASSES = [task for task in PAIRS if dataset_of(task) in ("signs", "fruit", "scenes")]


def plain(bench: Bench, task: str, method: str, seed: int) -> Finished:
    return bench.run(f"{method}-{name_of(task)}", *bench.domains(task), seed, method=method)


def unknown(bench: Bench, task: str, seed: int) -> Figures:
    source, target = bench.domains(task)
    others = sorted(set(source.labels) - set(SHARED))

    def run(name: str, of_source: list[str], of_target: list[str]) -> dict[str, float]:
        domains = source.of_classes(SHARED + of_source), target.of_classes(SHARED + of_target)
        return bench.run(f"{name}-{name_of(task)}", *domains, seed, data__unknown_classes=True).result["scores"]

    return {
        "Universal, H": 100 * run("universal", others[:10], others[10:])["h_score"],
        "Open, H": 100 * run("open", [], others)["h_score"],
        "Partial, accuracy": 100 * run("partial", others, [])["accuracy"],
        "Closed, accuracy": 100 * run("closed", others, others)["accuracy"],
        "Closed, without the key": 100 * plain(bench, task, "auto", seed).result["scores"]["accuracy"],
    }


def warns(run: Finished, kind: str) -> float:
    return 100.0 * any(warning["kind"] == kind for warning in run.result["warnings"])


def accuracy(run: Finished) -> float:
    return 100 * run.result["scores"]["accuracy"]


def is_in_range(run: Finished) -> float:
    low, high = run.result["estimated_accuracy"]["interval"]
    return 100.0 * (low <= run.result["scores"]["accuracy"] <= high)


def shifts(bench: Bench, task: str, seed: int) -> Figures:
    """The seed trains `source_only`, and draws the images that are left of a target with uneven classes."""
    source, target = bench.domains(task)
    classes, labels = np.unique(source.labels, return_inverse=True)
    centred = Probe.fit(unit(source.features), one_hot(labels, len(classes))).centred(unit(target.features))
    uneven, run = ten_to_one(target, np.random.default_rng(seed)), plain(bench, task, "auto", seed)
    methods = "source_only", "auto"
    before, after = (
        bench.run(f"uneven-{method}-{name_of(task)}", source, uneven, seed, method=method) for method in methods
    )
    return {
        "`source_only`": accuracy(plain(bench, task, "source_only", seed)),
        "Centred probe": 100 * np.mean(classes[centred.argmax(axis=1)] == target.labels),
        "`auto`": accuracy(run),
        "Gain at 10 to 1": accuracy(after) - accuracy(before),
        "`harm`": warns(run, "harm"),
    }


def peers(bench: Bench, task: str, seed: int) -> Figures:
    """skada's methods keep their defaults. With those, its SubspaceAlignment fails on the smaller domains."""
    import skada
    from sklearn.linear_model import LogisticRegression

    case = Case.of((), "", *bench.domains(task))
    rows, labels, domains = skada.utils.source_target_merge(
        case.source, case.target, case.source_labels, None, sample_domain=None
    )
    figures = {}
    for name in ("CORAL", "LinearOTMapping", "OTMapping"):
        model = getattr(skada, name)(base_estimator=LogisticRegression(max_iter=1000))
        figures[f"`{name}`"] = 100 * np.mean(
            model.fit(rows, labels, sample_domain=domains).predict(case.target) == case.labels
        )
    return figures


def unknown_third(bench: Bench, task: str, seed: int) -> Figures:
    """Every third class is taken from the source. The seed says whether that begins with the first, second or third."""
    source, target = bench.domains(task)
    domains = without_every_third_class(source, seed % 3), target
    run = bench.run(f"third-{name_of(task)}", *domains, seed, data__unknown_classes=True)
    return {
        "H": 100 * run.result["scores"]["h_score"],
        "Accuracy": accuracy(run),
        "Estimate": 100 * run.result["estimated_accuracy"]["value"],
        "In its range": is_in_range(run),
        "Warned without the key": warns(bench.run(f"third-plain-{name_of(task)}", *domains, seed), "unknown_classes"),
    }


def one_class(bench: Bench, task: str, seed: int) -> Figures:
    """The seed draws the class that makes up 95% of the target, and the images that make up the rest."""
    (source, target), random = bench.domains(task), np.random.default_rng(seed)
    target = nearly_one_class(target, random.choice(sorted(set(target.labels))), random)
    prior = ",".join(f"{name}={np.sum(target.labels == name)}" for name in sorted(set(source.labels)))
    runs = {"source_only": {"method": "source_only"}, "auto": {}, "with the prior": {"data__class_prior": prior}}
    found = {
        name: bench.run(f"one_class-{name.replace(' ', '_')}-{name_of(task)}", source, target, seed, **changes)
        for name, changes in runs.items()
    }
    return {
        f"{title}: {name}": 100 * run.result["scores"][key]
        for title, key in (("Accuracy", "accuracy"), ("Balanced", "balanced_accuracy"))
        for name, run in found.items()
    }


def confidence(bench: Bench, task: str, seed: int) -> Figures:
    run = plain(bench, task, "auto", seed)
    rejecting = bench.run(f"rejecting-{name_of(task)}", *bench.domains(task), seed, data__unknown_classes=True)
    right, sure = run.analysis.predicted == run.analysis.labels, run.analysis.confidence
    estimate = run.result["estimated_accuracy"]
    return {
        "Accuracy": accuracy(run),
        "Estimate": 100 * estimate["value"],
        "Its error": abs(100 * estimate["value"] - accuracy(run)),
        "In its range": is_in_range(run),
        "Range's width": 100 * float(np.ptp(estimate["interval"])),
        "`uncertain`": warns(run, "uncertain"),
        "AUROC": 100.0 if right.all() else 100 * roc_auc_score(right, sure),
        "`unknown_classes`": warns(run, "unknown_classes"),
        "Cost of rejecting": accuracy(run) - accuracy(rejecting),
        "Then in its range": is_in_range(rejecting),
    }


def harm(bench: Bench, task: str, seed: int) -> Figures:
    """`consensus` is the method that most often does harm."""
    run, before = plain(bench, task, "consensus", seed), plain(bench, task, "source_only", seed)
    return {"Gain of `consensus`": accuracy(run) - accuracy(before), "`harm`": warns(run, "harm")}


TABLES: Tables = {
    "unknown": (unknown, OFFICE),
    "unknown_third": (unknown_third, WITH_MANY_CLASSES),
    "shifts": (shifts, PAIRS + OFFICE),
    "one_class": (one_class, [*OFFICE, *PAIRS]),
    "confidence": (confidence, PAIRS + OFFICE),
    "peers": (peers, PAIRS),
    "harm": (harm, PAIRS),
}


if __name__ == "__main__":
    measure(__doc__, TABLES)
