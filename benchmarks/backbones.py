"""Compares backbones, their preprocessing and ways to speed them up, by the accuracy of `auto` and by their speed.

    python benchmarks/backbones.py --workdir=runs/backbones --data=data

`--data` is as for real_shifts.py. A candidate is one or more parts joined by `+`. A part is a backbone, perhaps with a
variant after a colon. Every variant is given whole images, as the default is.

The numbers of `auto` are those that were fitted without the task's dataset. `auto` draws no random numbers, so there
are no seeds.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import shortcuts
from real_shifts import LEFT_OUT, OFFICE, PAIRS, dataset_of
from shift_cases import Case
from shift_features import Rows, folders_of, read_rows
from uda_jax.configs import custom

from uda_jax.data.descriptions import class_texts
from uda_jax.data.given import list_given
from uda_jax.data.pixels import prepare
from uda_jax.feature_space.adaptation import solve
from uda_jax.feature_space.checks import reverse_validation
from uda_jax.models.joined import joined_features
from uda_jax.runtime.backend import keep_compiled_programs
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.keys import by_dotted_key
from uda_jax.settings.sections import Settings
from uda_jax.tasks.backbone_weights import load_backbone
from uda_jax.tasks.features import FrozenFeatures, feature_extractor
from uda_jax.training.precision import computing

CANDIDATES = [
    *("dinov2_small", "facebook/dinov2-small", "dinov2_small:whole", "dinov2_small:augmented", "dinov2_centre"),
    *("siglip2_base", "siglip2_base+dinov2_small:whole", "siglip2_base+dinov2_centre"),
    *(f"siglip2_base:{variant}+dinov2_centre:{variant}" for variant in ("merged", "unenlarged", "int8")),
]
_PATCHES = {"merged": shortcuts.merged_tokens, "int8": shortcuts.int8_products}
_TIMED_IMAGES = 32


@dataclasses.dataclass(frozen=True)
class Part:
    workdir: Path
    backbone: str
    variant: str

    def rows(self, folder: str, *, is_source: bool) -> Rows:
        plain = dataclasses.replace(self, variant="whole" if self.backbone == "dinov2_small" else "")
        if self.variant == "unenlarged" and self.side(folder) == 224:
            return plain.rows(folder, is_source=is_source)
        if self.variant != "augmented":
            return self._stored(folder)
        both = [plain._stored(folder), *([self._stored(folder)] if is_source else [])]
        features, labels = [rows.features for rows in both], [rows.labels for rows in both]
        return Rows(np.concatenate(features), np.concatenate(labels), both[0].texts)

    def side(self, folder: str) -> int:
        return (
            shortcuts.unenlarged_side(list(map(str, Path(folder).glob("*/*")))) if self.variant == "unenlarged" else 224
        )

    def settings(self, side: int) -> Settings:
        changes: dict[str, Any] = {"model.backbone": self.backbone, "data.image_size": side}
        changes |= {"data.crop_fraction": 1.0} if self.variant else {}
        return settings_of(by_dotted_key(custom.get_config()) | changes)

    @functools.cache  # noqa: B019
    def seconds_per_image(self, side: int) -> float:
        settings = self.settings(side)
        pixels = np.zeros((_TIMED_IMAGES, settings.data.stored_side, settings.data.stored_side, 3), np.uint8)
        with computing(settings), _PATCHES.get(self.variant, contextlib.nullcontext)():
            extract = feature_extractor(_features(settings).variables, settings.model, settings)
            seconds = min(timeit.repeat(lambda: extract(pixels), number=1, repeat=3)) / _TIMED_IMAGES
        return seconds * (1.5 if self.variant == "augmented" else 1)

    def _stored(self, folder: str) -> Rows:
        path = self.workdir / self.backbone / self.variant / f"{Path(folder.removesuffix('/images')).name}.npz"
        if not path.exists():
            settings = self.settings(self.side(folder))
            (domain,) = prepare([list_given("images", folder, settings.data)], settings.data)
            classes, labels = np.unique([Path(image).parent.name for image in domain.paths], return_inverse=True)
            with computing(settings):
                texts = _features(self.settings(224)).of_texts(class_texts("", classes.tolist()))
                if self.variant in ("augmented", *_PATCHES):  # The cache must not keep these features.
                    pixels = shortcuts.augmented(domain.pixels[:]) if self.variant == "augmented" else domain.pixels
                    with _PATCHES.get(self.variant, contextlib.nullcontext)():
                        features = feature_extractor(_features(settings).variables, settings.model, settings)(pixels)
                else:
                    features = _features(settings).of_images("images", domain)[:]
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, x=features, y=labels, classes=classes, texts=np.zeros(0) if texts is None else texts)
        return read_rows(path)


@functools.lru_cache(4)
def _features(settings: Settings) -> FrozenFeatures:
    return FrozenFeatures(*load_backbone(settings), settings.model, settings)


def joined(parts: list[Rows]) -> Rows:
    """As a run joins them. Only the first part may have texts."""
    if len(parts) == 1:
        return parts[0]
    features = np.asarray(joined_features([part.features for part in parts]))
    after = features.shape[1] - parts[0].features.shape[1]
    texts = {name: len(parts) ** 0.5 * np.pad(text, (0, after)) for name, text in parts[0].texts.items()}
    return Rows(features, parts[0].labels, texts)


def case_of(parts: list[Part], data: str, task: str) -> Case:
    folders = enumerate(folders_of(data, task))
    source, target = (joined([part.rows(folder, is_source=not role) for part in parts]) for role, folder in folders)
    return Case.of((dataset_of(task),), "whole", source, target)


def accuracy(case: Case) -> float:
    numbers = json.loads(LEFT_OUT.read_text())[case.datasets[0]]
    head = solve(case.features, rejects=False, numbers=numbers).head
    return 100 * float(np.mean(head.logits(case.target).argmax(axis=1) == case.labels))


def images_per_second(parts: list[Part], data: str) -> float:
    """On the images of the pairs, without decoding them."""
    folders = {folder for task in PAIRS for folder in folders_of(data, task)}
    return len(folders) / sum(part.seconds_per_image(part.side(folder)) for part in parts for folder in folders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--candidates", nargs="+", default=CANDIDATES)
    parser.add_argument(
        "--columns", nargs="+", choices=["pairs", "office", "speed"], default=["pairs", "office", "speed"]
    )
    parser.add_argument("--choose", action="store_true", help="add a row that takes a candidate for each task")
    arguments = parser.parse_args()
    keep_compiled_programs()
    groups = {name: tasks for name, tasks in (("pairs", PAIRS), ("office", OFFICE)) if name in arguments.columns}
    print("| Candidate | " + " | ".join(arguments.columns) + " |\n" + "|---" * (len(arguments.columns) + 1) + "|")
    chosen: dict[str, tuple[float, float]] = {}  # For each task, the best score without labels, and that accuracy.
    for candidate in arguments.candidates:
        parts = [Part(arguments.workdir, *name.partition(":")[::2]) for name in candidate.split("+")]
        cells, by_task = [], {}
        for tasks in groups.values():
            for task in tasks:
                by_task[task] = accuracy(case := case_of(parts, arguments.data, task))
                if arguments.choose:
                    score = reverse_validation(case.source, case.features.known, case.target)
                    chosen[task] = max(chosen.get(task, (-1, 0)), (score, by_task[task]), key=lambda pair: pair[0])
            cells.append(float(np.mean([by_task[task] for task in tasks])))
        cells += [images_per_second(parts, arguments.data)] if "speed" in arguments.columns else []
        print(f"| `{candidate}` | " + " | ".join(f"{cell:.1f}" for cell in cells) + " |", flush=True)
        (arguments.workdir / f"{candidate.replace('/', '_')}.json").write_text(json.dumps(by_task, indent=2))
    if chosen:
        means = (np.mean([chosen[task][1] for task in tasks]) for tasks in groups.values())
        print("| The best by reverse validation | " + " | ".join(f"{mean:.1f}" for mean in means) + " |")


if __name__ == "__main__":
    main()
