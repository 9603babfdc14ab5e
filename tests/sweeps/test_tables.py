import csv
import statistics

import pytest

from tests.support import REPOSITORY, SHARED_DATA, upload
from uda_jax.sweeps import sensitivity
from uda_jax.sweeps.definition import load_sweep
from uda_jax.sweeps.published import MEAN, published
from uda_jax.sweeps.runs import make_plan

SHIPPED = [path.stem for path in sorted(REPOSITORY.glob("configs/sweeps/[!_]*.py"))]
NOT_IMPLEMENTED = {"mimtfl"}  # The papers' tables list it, but the package does not have it.
TEMPERATURES = "--methods=source_only,scda", "--vary=scda.temperature=1,5,10", "--seeds=0", "--jobs=4"


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_table_has_means_spreads_and_the_papers_figures_in_three_formats(sweep):
    accuracies = {"amazon": [0.9, 0.94], "dslr": [0.74, 0.7]}
    sweep.accuracy_of = lambda run: accuracies[run.task.source][run.seed]
    flags = "--tasks=amazon:webcam,dslr:amazon", "--seeds=0,1", "--jobs=4"
    assert sweep(*flags).table == [
        ["Method", "amazon→webcam", "dslr→amazon", "Mean"],
        ["scda", "92.0 ± 2.8", "72.0 ± 2.8", "82.0 ± 0.0"],
        ["scda, published", "94.2", "75.7", f"{(94.2 + 75.7) / 2:.1f}"],
    ]
    assert "Table 3 of the SCDA paper" in sweep.out
    assert (sweep.folder / "table.md").read_text() in sweep.out
    assert read_csv(sweep.folder / "table.csv") == sweep.table
    assert r"scda & 92.0 $\pm$ 2.8 & 72.0 $\pm$ 2.8 & 82.0 $\pm$ 0.0 \\" in (sweep.folder / "table.tex").read_text()
    assert sweep(*flags, "--checkpoint=last").table[1][1] == "82.0 ± 2.8"

    sweep(*flags, "--tasks=webcam:dslr", "--seeds=2", "--table_only")
    assert sweep.table[1][1:] == ["92.0 ± 2.8 (2 of 3)", "72.0 ± 2.8 (2 of 3)", "missing", "missing"]
    assert [row[4] for row in read_csv(sweep.folder / "runs.csv")].count("missing") == 5


def test_a_sweep_in_a_bucket_is_tabulated_there(sweep, bucket):
    table = sweep("--seeds=0").table
    (sweep.folder / "table.md").unlink()
    sweep.folder = upload(sweep.folder, f"{bucket}/sweep")
    assert sweep("--seeds=0").table == table
    assert (sweep.started, f"are in {bucket}/sweep" in sweep.out) == ([], True)


def test_the_validator_chooses_a_setting_whatever_the_labels_say(sweep, monkeypatch):
    figures, draw = [], sensitivity.sensitivity
    monkeypatch.setattr(sensitivity, "sensitivity", lambda scores: figures.append(draw(scores)) or figures[-1])

    def by_temperature(values):
        return lambda run: values[dict(run.row.setting).get("scda.temperature")]

    sweep.accuracy_of = by_temperature({None: 0.6, 1: 0.7, 5: 0.8, 10: 0.9})
    sweep.score_of = by_temperature({None: 1, 1: 0.2, 5: 0.4, 10: 0.3})
    assert len(sweep(*TEMPERATURES).started) == 4  # The baseline has no temperature.
    assert [row for row in sweep.table if "chosen" in row[0]] == [["scda, scda.temperature=5.0 (chosen)", "80.0"]]
    assert "(the oracle) is scda, scda.temperature=10.0." in sweep.out
    curves = [[list(curve.lines[0].get_ydata()) for curve in axes.containers] for axes in figures[0].axes]
    assert curves == [[[60] * 3, [70, 80, 90]], [[0.2, 0.4, 0.3]]]
    assert (sweep.folder / "sensitivity.pdf").read_bytes().startswith(b"%PDF")


def test_without_labels_a_setting_is_still_chosen(sweep):
    sweep.accuracy_of, sweep.score_of = lambda run: None, lambda run: -dict(run.row.setting).get("scda.temperature", 0)
    assert ["scda, scda.temperature=1.0 (chosen)", "no labels"] in sweep(*TEMPERATURES).table
    assert "oracle" not in sweep.out


def test_users_names_stay_text_and_inside_the_sweeps_folder(sweep, sweep_file):
    label, tasks = r"=A1|<b>\input{x}_50%", [("../../a/train", "猫"), ("../../b/train", "猫")]
    assert len(set(sweep(sweep_file({"methods": {label: {}}, "tasks": tasks, "seeds": [0]}, "custom")).started)) == 2
    assert len(list(sweep.folder.glob("runs/*/*/result.json"))) == 2
    assert sweep.table[1][0] == r"=A1\|\<b\>\\input{x}\_50%"
    assert read_csv(sweep.folder / "table.csv")[1][0] == f"'{label}"
    assert r"=A1$|$$<$b$>$\textbackslash{}input\{x\}\_50\% &" in (sweep.folder / "table.tex").read_text()


def test_domainnet_has_a_square_for_each_method(sweep):
    header, *rows = sweep("--config=scda_table1", "--table_only").table
    assert sweep.out.startswith("720 runs")
    square = {row[1]: dict(zip(header[2:], row[2:], strict=True)) for row in rows if row[0] == "source_only, published"}
    assert (square["clipart"]["sketch"], square["sketch"]["clipart"], square["real"]["real"]) == ("41.0", "46.9", "")
    assert square["real"]["Mean"] == f"{statistics.mean([48.4, 22.2, 49.4, 6.4, 38.8]):.1f}"
    assert {row[0] for row in rows if row[0].startswith("mimtfl")} == {"mimtfl, published"}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_sweep_is_valid_and_covers_its_published_table(name, tmp_path):
    plan = make_plan(load_sweep(name, {}, {}), tmp_path)
    values = [plan.values(run) for run in plan.runs if (run.task, run.seed) == (plan.sweep.tasks[0], 0)]
    assert len({str(each) for each in values}) == len(plan.rows) > 1
    if "_table" in name:
        cells = published(plan.sweep.published, values[0]["data.dataset"], "").cells
        assert set(plan.sweep.methods) == set(cells) - NOT_IMPLEMENTED
        assert set(plan.sweep.tasks) == set(cells["source_only"]) - {MEAN}


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason=f"needs the reference tables beside {SHARED_DATA}")
def test_the_published_figures_are_the_references():
    reference = read_csv(SHARED_DATA.parent / "reference" / "published.csv")[1:]
    ours = read_csv(REPOSITORY / "uda_jax/sweeps/published.csv")[1:]
    assert [row[-4:] for row in ours] == [row[-4:] for row in reference]
