"""Draws the report's figures, and fills them into its template."""

import dataclasses
import io
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jinja2
import matplotlib
from markupsafe import Markup
from PIL import Image

import uda_jax
from uda_jax.data.folders import shared_start
from uda_jax.evaluation import summary
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.progress import progress_bar
from uda_jax.report import advice, figures, text
from uda_jax.report.chosen_images import explain
from uda_jax.report.measures import Subject
from uda_jax.report.pictures import data_url
from uda_jax.storage.files import Location
from uda_jax.storage.outputs import OutputFolder

_OF_ALL_RUNS = {
    "coverage": figures.coverage,
    "curves": figures.training_curves,
    "terms": figures.term_curves,
    "pseudo_labels": figures.pseudo_label_curves,
}
_OF_THE_FIRST_RUNS = {
    "tsne": figures.embeddings,
    "distance": figures.a_distances,
    "confusion": figures.confusions,
    "classes": figures.class_accuracies,
    "predicted": figures.predicted_shares,
    "chosen_images": figures.chosen_maps,
    "activations": figures.activation_maps,
    "noise": figures.noise_sensitivity,
}
_IN_DETAIL = 4  # Only this many runs get their own panels, because each takes several seconds to draw.
_COLOURS = "#8a8f98 #0b6bcb #e8710a #1e8e3e #c5221f #9334e6 #12a4af #8d6e63 #e52592 #b0a000".split()  # noqa: SIM905
# All text is escaped, so that a class name or a path is never taken for markup.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("uda_jax.report", ""),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: value if hasattr(value, "__html__") else text.printable(str(value)),
)


def write_report(
    runs: Sequence[FinishedRun], path: Location, pdf_folder: Location | None = None, images: str | None = None
) -> None:
    """Writes the report on one run, or a comparison of several, to `path`.

    A single run is shown beside its baseline, if it has one. If `pdf_folder` is given, each figure is also saved there.
    `images` names further images for which to draw activation maps.
    """
    drawings, subjects, pdfs, svgs = _OF_ALL_RUNS | _OF_THE_FIRST_RUNS, _subjects(runs), {}, {}
    output = OutputFolder("--output", path.parent, is_ours=path == runs[0].folder / "report.html")
    output.check([path.name])
    if pdf_folder:
        OutputFolder("--figures", pdf_folder).check(f"{name}.pdf" for name in drawings)
    if images is not None:
        for number, chosen in enumerate(explain([subject.run for subject in subjects[:_IN_DETAIL]], images)):
            subjects[number] = dataclasses.replace(subjects[number], chosen=chosen)
    bar = progress_bar("Writing the report", len(drawings), "figure", iterable=drawings.items())
    with bar, ThreadPoolExecutor(1) as pool, matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        # Drawing uses only one core, so the model runs on its sample images meanwhile.
        probing = pool.submit(lambda: [subject.probed for subject in subjects[:_IN_DETAIL]])
        # The browser draws the text with its own fonts, so characters that Matplotlib's font lacks do no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        for name, draw in bar:
            if draw is figures.activation_maps:
                probing.result()
            if figure := draw(subjects if name in _OF_ALL_RUNS else subjects[:_IN_DETAIL]):
                svgs[name] = _data_url("svg+xml", _saved(figure.savefig, format="svg", metadata={"Date": None}))
                if pdf_folder:
                    pdfs[f"{name}.pdf"] = _saved(figure.savefig, format="pdf", dpi=200)
    thumbnails = map(Image.fromarray, subjects[:_IN_DETAIL][-1].run.analysis.uncertain_pixels)
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=f"Report on {runs[0].result['method']}" if len(runs) == 1 else f"Comparison of {len(runs)} runs",
        run=runs[0] if len(runs) == 1 else None,
        subjects=subjects,
        detailed=subjects[:_IN_DETAIL],
        are_comparable=all(run.scores_the_images_of(runs[0]) for run in runs),
        figures=svgs,
        photos=[_data_url("jpeg", _saved(image.save, format="JPEG", quality=90)) for image in thumbnails],
        folder=path.parent,
        advice=advice,
        summary=summary,
        text=text,
        version=uda_jax.__version__,
    )
    output.write({path.name: page.lstrip().encode()})
    if pdf_folder:
        OutputFolder("--figures", pdf_folder).write(pdfs)


def _subjects(runs: Sequence[FinishedRun]) -> list[Subject]:
    if len(runs) == 1:
        run, method = runs[0], runs[0].result["method"]
        before = [Subject(run.baseline, "Before (source_only)", _COLOURS[0])] if run.baseline else []
        return [*before, Subject(run, f"After ({method})" if before else method, _COLOURS[1])]
    titles = [run.result["method"] for run in runs]
    if len(set(titles)) < len(runs):
        shared = len(shared_start(run.folder.parts[:-1] for run in runs))
        titles = [
            f"{n}. {text.printable('/'.join(run.folder.parts[shared:]), 36)}" for n, run in enumerate(runs, start=1)
        ]
    return [Subject(run, titles[number], _COLOURS[number % len(_COLOURS)]) for number, run in enumerate(runs)]


def _saved(save: Callable[..., object], **options: object) -> bytes:
    save(content := io.BytesIO(), **options)
    return content.getvalue()


def _data_url(kind: str, content: bytes) -> Markup:
    return Markup(data_url(kind, content))
