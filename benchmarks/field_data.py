"""Measures unknown classes, rare classes, calibration and the use of a few labels, and prints a Markdown table.

    python benchmarks/field_data.py unknown --workdir=runs/field --data=data --backbone=siglip_base

`--data` is as for real_shifts.py. Target labels only build the cases, answer `to_label.csv` and score, except in the
columns named oracle. `fit` prints the constants of calibration.py, which it fits on the tuning tasks.
"""

import csv
import dataclasses

import numpy as np
from real_shifts import OFFICE, PAIRS, name_of
from shift_features import TUNING, Bench, Finished, Rows
from shift_tables import Figures, Tables, measure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import uda_jax
from uda_jax.evaluation.calibration import fit_witnesses
from uda_jax.evaluation.feature_space import Features
from uda_jax.evaluation.model_file import read_model
from uda_jax.evaluation.scores import scores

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
PACS = [task for task in PAIRS if "pacs" in task]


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


def unknown_pacs(bench: Bench, task: str, seed: int) -> Figures:
    """The seed draws the two classes that the source lacks. The threshold is put on the softmax of `source_only`."""
    source, target = bench.domains(task)
    source = source.of_classes(np.random.default_rng(seed).permutation(sorted(set(source.labels)))[2:])
    ours = bench.run(f"lacking-{name_of(task)}", source, target, seed, data__unknown_classes=True)
    before = bench.run(f"lacking-source_only-{name_of(task)}", source, target, seed, method="source_only")
    stored = read_model(before.folder)
    softmax = uda_jax.Model(dataclasses.replace(stored, head=None)).predict(target.features).probabilities
    classes = [*stored.classes, "unknown"]
    labels = np.array([classes.index(it if it in classes else "unknown") for it in target.labels])

    def h_score(threshold: float) -> float:
        predicted = np.where(softmax.max(axis=1) < threshold, len(stored.classes), softmax.argmax(axis=1))
        return 100 * (scores(predicted, labels, classes, has_unknown=True) or {})["h_score"]

    return {
        "H": 100 * ours.result["scores"]["h_score"],
        "Threshold 0.9": h_score(0.9),
        "Best threshold (oracle)": max(map(h_score, np.quantile(softmax.max(axis=1), np.linspace(0, 1, 101)))),
        "Warned without the key": 100.0 * any(it["kind"] == "unknown_classes" for it in before.result["warnings"]),
    }


def one_class(bench: Bench, task: str, seed: int) -> Figures:
    """The seed draws the class that makes up 95% of the target, and the images that make up the rest."""
    (source, target), random = bench.domains(task), np.random.default_rng(seed)
    is_main = target.labels == random.choice(sorted(set(target.labels)))
    rare = random.choice(np.flatnonzero(~is_main), max(1, round(is_main.sum() / 19)), replace=False)
    target = target.where(np.concatenate([np.flatnonzero(is_main), rare]))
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
    run, before, target = (
        plain(bench, task, "auto", seed),
        plain(bench, task, "source_only", seed),
        bench.domains(task)[1],
    )
    right, sure = run.analysis.predicted == run.analysis.labels, run.analysis.confidence
    stored = read_model(before.folder)
    raw = uda_jax.Model(dataclasses.replace(stored, head=None)).predict(target.features)
    estimate, classes = run.result["estimated_accuracy"], run.result["classes"]
    shares = np.bincount(run.analysis.labels, minlength=len(classes)) / len(right)

    def auroc(right: np.ndarray, sure: np.ndarray) -> float:
        return 100.0 if right.all() else 100 * roc_auc_score(right, sure)

    def error(run: Finished) -> float:
        return 100 * abs(run.result["estimated_accuracy"]["value"] - run.result["scores"]["accuracy"])

    return {
        "Accuracy": 100 * right.mean(),
        "Estimate": 100 * estimate["value"],
        "Its error": error(run),
        "In its range": 100.0 * (estimate["interval"][0] <= right.mean() <= estimate["interval"][1]),
        "Range's width": 100 * float(np.ptp(estimate["interval"])),
        "ECE": 100 * np.abs(np.bincount(np.minimum(15 * sure, 14).astype(int), sure - right)).sum() / len(right),
        "AUROC": auroc(right, sure),
        "`source_only`: AUROC of its softmax": auroc(np.array(raw.labels) == target.labels, raw.confidence),
        "`source_only`: error": error(before),
        "Shares' error": 50 * np.abs(shares - [run.result["estimated_shares"][name] for name in classes]).sum(),
        "Warned of unknown": 100.0 * any(it["kind"] == "unknown_classes" for it in run.result["warnings"]),
    }


def labels(bench: Bench, task: str, seed: int) -> Figures:
    """A gain compares two models on the same images, which are those that got no label."""
    (source, target), first = bench.domains(task), plain(bench, task, "auto", seed)
    was_right = np.array(uda_jax.load(first.folder).predict(target.features).labels) == target.labels
    with (first.folder / "to_label.csv").open(newline="") as file:
        suggested = [int(row["path"]) for row in csv.DictReader(file)][:30]
    figures = {"Without labels": 100 * was_right.mean()}
    for name, rows in (
        ("suggested", suggested),
        ("random", np.random.default_rng(seed).permutation(len(was_right))[:30]),
    ):
        answers = first.folder / f"{name}.csv"
        answers.write_text("path,label\n" + "".join(f"{row},{target.labels[row]}\n" for row in rows))
        result = bench.run(f"{name}-{name_of(task)}", source, target, seed, data__target_labelled=str(answers)).result
        accuracy, estimate = result["scores"]["accuracy"], result["estimated_accuracy"]
        figures[f"Gain, 30 {name}"] = 100 * (accuracy - np.delete(was_right, rows).mean())
        if name == "suggested":
            figures["Estimate's error"] = 100 * abs(estimate["value"] - accuracy)
            figures["In its range"] = 100.0 * (estimate["interval"][0] <= accuracy <= estimate["interval"][1])
            figures["Range's width"] = 100 * float(np.ptp(estimate["interval"]))
    return figures


def fit(bench: Bench) -> None:
    """A logistic regression over the predictions of three methods, in which each task has the same weight."""

    def evidence(source: Rows, target: Rows, run: Finished) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        classes, predictions = run.result["classes"], uda_jax.load(run.folder).predict(target.features)
        known, none = np.array([classes.index(it) for it in source.labels]), np.zeros(0, int)
        features = Features(source.features, known, target.features, target.features[none], none, len(classes))
        fitted, size = fit_witnesses(features, np.zeros(0)), len(target.labels)
        margins = fitted.calibration.margins(target.features, predictions.probabilities.argmax(axis=1))
        columns = np.stack([*margins, np.full(size, fitted.agreement)], axis=1)
        return columns, np.array(predictions.labels) == target.labels, np.full(size, 400 / size)

    tasks = [task for task in PAIRS + OFFICE if name_of(task) in TUNING]
    methods = "source_only", "auto", "consensus"
    parts = [evidence(*bench.domains(task), plain(bench, task, method, 0)) for task in tasks for method in methods]
    model = LogisticRegression(C=10).fit(*map(np.concatenate, zip(*parts, strict=True)))
    print("linear {:.2f}, clusters {:.2f}, agreement {:.2f}, offset {:.2f}".format(*model.coef_[0], *model.intercept_))


TABLES: Tables = {
    "unknown": (unknown, OFFICE),
    "unknown_pacs": (unknown_pacs, PACS),
    "one_class": (one_class, [*OFFICE, *PAIRS]),
    "confidence": (confidence, PAIRS + OFFICE),
    "labels": (labels, PAIRS),
}


if __name__ == "__main__":
    measure(__doc__, TABLES, fit=fit)
