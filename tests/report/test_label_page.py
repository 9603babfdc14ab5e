import base64
import csv
import io
import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import optax
import pytest
from PIL import Image

from tests.support import download, tiny_config, upload, write_class_folders
from uda_jax import train_and_evaluate
from uda_jax.data.settings import DataSettings
from uda_jax.main import main
from uda_jax.report.next_command import next_command
from uda_jax.report.pictures import pictures_of
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.storage.spreadsheets import as_csv, from_cell
from uda_jax.tasks.domains import locate_domains

full = pytest.mark.full
HOSTILE = ("</script><img src=x onerror=alert(1)>", "=1+1", 'it\'s "猫", $HOME')
QUICK = {"method": "auto", "model.backbone": "small_cnn", "data.image_size": 16, "model.freeze_backbone": True}
QUICK |= {"train.report": False}


def train(source, target, workdir, **changes):
    values = QUICK | {"data.source": source, "data.target": target} | changes
    flags = [f"--config.{key}={value}" for key, value in values.items()]
    assert main(["--config=custom", *flags, f"--workdir={workdir}"]) == 0


def write_list(path, classes, *, per_class, seed):
    """A table, because a folder's name cannot hold a slash. Returns each image's class by its path."""
    folder = write_class_folders(
        path.with_suffix(""), per_class=per_class, seed=seed, classes=map(str, range(len(classes)))
    )
    labels = {str(file): classes[int(file.parent.name)] for file in sorted(folder.glob("*/*"))}
    path.write_bytes(as_csv(["path", "label"], labels.items()))
    return labels


def content_of(workdir):
    return json.loads(re.search(r'id="content">(.*?)</script>', (workdir / "label.html").read_text())[1])


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def pixels_of(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def shown_classes(page):
    """The key of each class, in the order of the page."""
    cards = page.locator("#classes button").evaluate_all(
        "cards => cards.map(card => ['b', 'kbd'].map(tag => card.querySelector(tag).textContent))"
    )
    return dict(cards)


def number_of_image(page):
    return int(page.locator("#about").inner_text().split()[1])


def save(page, folder):
    """Saves as a browser does, and returns the file and the command that the page then shows."""
    with page.expect_download() as started:
        page.keyboard.press("Control+s")
    started.value.save_as(file := folder / started.value.suggested_filename)
    return file, page.locator("#command").text_content()


def paste(command, monkeypatch):
    """A real shell reads the command. The program then runs in this process, which is quicker. Returns the workdir."""
    program = re.search(r"^(.*?) '?--config=", command, re.MULTILINE)[1]
    assert shutil.which(shlex.split(program)[0])
    printing = command.replace(program, 'printf "%s\\0" "$PWD"', 1)
    folder, *words = subprocess.check_output(["bash", "-c", printing], cwd="/", text=True).split("\0")[:-1]
    monkeypatch.chdir(folder)
    assert main(words) == 0
    return words[-1].removeprefix("--workdir=")


def test_two_rounds_of_labelling_from_the_first_image_to_a_run_on_the_saved_files(page, tmp_path, monkeypatch):
    (here := tmp_path / "it's $here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_list(here / "source.csv", HOSTILE, per_class=5, seed=0)
    truth = write_list(here / "target.csv", HOSTILE, per_class=7, seed=1)
    train("source.csv", "target.csv", "first run")
    rows, press = rows_of(here / "first run/to_label.csv"), page.keyboard.press
    predicted = {row["path"]: from_cell(row["label"]) for row in rows_of(here / "first run/predictions.csv")}
    page.goto((here / "first run/label.html").as_uri())

    assert "target/" not in page.locator("body").inner_text()  # A path may give the class away.
    keys = shown_classes(page)
    assert set(keys) == set(HOSTILE)
    for number, row in enumerate(rows[:10], start=1):
        assert (number_of_image(page), shown_classes(page)) == (number, keys)
        shown = pixels_of(page.locator("#picture").get_attribute("src"))
        np.testing.assert_array_equal(shown, Image.open(row["path"]))
        if row["reason"] == "random":
            assert list(shown_classes(page)) == sorted(HOSTILE)
        else:
            assert next(iter(shown_classes(page))) == predicted[row["path"]]
        press(keys[truth[row["path"]]])
    expected = {row["path"]: truth[row["path"]] for row in rows[:10]}

    press("Space")  # Image 11 is skipped.
    press("1")
    assert number_of_image(page) == 13
    page.reload()
    assert (number_of_image(page), page.locator("#count").inner_text()) == (13, "11 of 21 labelled")
    press("Backspace")
    assert (number_of_image(page), page.locator("#count").inner_text()) == (12, "10 of 21 labelled")
    page.keyboard.type("no such class\n")
    assert (number_of_image(page), shown_classes(page)) == (12, {})
    press("Escape")
    page.keyboard.type("=1")
    assert list(shown_classes(page)) == ["=1+1"]
    press("Enter")
    expected[rows[11]["path"]] = "=1+1"

    page.locator("#only-random").click()
    for number in (15, 20):
        assert number_of_image(page) == number
        press("3")
        expected[rows[number - 1]["path"]] = sorted(HOSTILE)[2]
    assert page.locator("#end").is_visible()
    file, command = save(page, tmp_path / "Downloads")
    filled_in = [[row["path"], expected.get(row["path"], ""), *list(row.values())[2:]] for row in rows]
    assert file.read_bytes() == as_csv(list(rows[0]), filled_in)
    press("Backspace")
    assert not page.locator("#command").is_visible()  # The saved file is now out of date.

    second = here / paste(command, monkeypatch)
    assert json.loads((second / "result.json").read_text())["images"]["labelled_target"] == 13
    page.goto((second / "label.html").as_uri())
    assert page.locator("#count").inner_text() == "0 of 8 labelled"
    press("2")
    save(page, tmp_path / "my files")
    page.locator("#folder").fill(str(tmp_path / "my files"))
    third = here / paste(page.locator("#command").text_content(), monkeypatch)
    assert json.loads((third / "result.json").read_text())["images"]["labelled_target"] == 14


def test_the_targets_labels_do_not_change_the_page_and_random_images_carry_no_opinion(folders, tmp_path):
    files, pages = sorted(folders[1].glob("*/*")), []
    for labels in ([file.parent.name for file in files], [file.parent.name for file in files[::-1]]):
        (tmp_path / "target.csv").write_bytes(as_csv(["path", "label"], zip(files, labels, strict=True)))
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        train(folders[0], tmp_path / "target.csv", tmp_path / "run")
        pages.append((tmp_path / "run/label.html").read_bytes())
    assert pages[0] == pages[1]
    content, rows = content_of(tmp_path / "run"), rows_of(tmp_path / "run/to_label.csv")
    assert [not image["likely"] for image in content["images"]] == [row["reason"] == "random" for row in rows]
    assert [each["name"] for each in content["classes"]] == ["blue", "green", "red"]
    for channel, each in zip((2, 1, 0), content["classes"], strict=True):
        assert [pixels_of(url).mean(axis=(0, 1)).argmax() for url in each["examples"]] == [channel] * 4


def test_a_lost_page_is_written_again_from_the_edited_table_though_the_target_has_moved(folders, tmp_path, capsys):
    train(*folders, run := tmp_path / "run")
    rows = rows_of(run / "to_label.csv")[3:0:-1]
    lines = ["path;label;reason;comment", *(f"{row['path']};RED;{row['reason']};=A1" for row in rows), "gone.png;;;"]
    (run / "to_label.csv").write_text(edited := "\n".join(lines), encoding="utf-8-sig")
    (run / "label.html").unlink()
    train(folders[0], folders[1].rename(tmp_path / "moved"), run)
    content = content_of(run)
    assert [image["label"] for image in content["images"]] == [2, 2, 2]
    assert (content["header"][3], content["lines"][3][0]) == ("comment", "gone.png")
    for row, image, cells in zip(rows, content["images"], content["lines"], strict=False):
        assert cells == [row["path"].replace("/target/", "/moved/"), "RED", row["reason"], "'=A1"]
        np.testing.assert_array_equal(pixels_of(image["picture"]), Image.open(cells[0]))
    assert (run / "to_label.csv").read_text(encoding="utf-8-sig") == edited

    (run / "label.html").unlink()
    (run / "to_label.csv").write_text("path,reason\na.png,random\n")
    train(folders[0], tmp_path / "moved", run)
    assert "has lost its column path or its column label" in capsys.readouterr().err
    assert not (run / "label.html").exists()


@pytest.mark.parametrize("form", ["folder", "archive", "array", "deleted"])
def test_a_picture_comes_from_the_original_and_keeps_its_shape(form, folders, tmp_path):
    (target := tmp_path / "large").mkdir()
    pixels = np.zeros((600, 1800, 3), np.uint8)
    pixels[:, 900:] = 255
    Image.fromarray(pixels).save(target / "a.png")
    np.savez(tmp_path / "large.npz", images=pixels[None])
    names = {"archive": shutil.make_archive(target, "zip", target), "array": tmp_path / "large.npz"}
    settings = DataSettings(source=str(folders[0]), target=str(names.get(form, target)), image_size=16, crop="none")
    domain = locate_domains(settings)().target
    if form == "deleted":
        shutil.rmtree(target)
    (shown,) = map(pixels_of, pictures_of(domain, [0], "data.target", settings, 720))
    assert shown.shape == ((16, 16, 3) if form == "deleted" else (240, 720, 3))
    assert (shown[:, :2].max(), shown[:, -2:].min()) == (0, 255)


@pytest.mark.parametrize("name", ["custom", "pfan_digits", "scda_office31"])
def test_for_a_run_from_python_the_command_gives_the_same_settings(name, tmp_path):
    settings = settings_of(
        load_config(name, {"seed": "3", "train.optimiser": "adamw", "data.class_aliases": "a b='c'"})
    )
    words = shlex.split(next_command(settings, tmp_path, None)["start"].replace("\\\n", ""))
    overrides = dict(word.removeprefix("--config.").split("=", 1) for word in words if word.startswith("--config."))
    assert "--config=custom" in words
    assert settings_of(load_config("custom", overrides)) == settings


def test_a_run_from_python_with_its_own_optimiser_is_asked_for_a_config_file(folders, tmp_path):
    command = next_command(settings_of(tiny_config(*folders, train__optimiser=optax.sgd(0.1))), tmp_path, None)
    assert "--config=YOUR_CONFIG.py" in command["start"]
    assert "train.optimiser" not in command["start"]
    assert "Replace YOUR_CONFIG.py" in command["note"]


@full
def test_among_345_classes_the_likely_ones_have_keys_and_the_search_finds_any(page, tmp_path):
    classes = [*HOSTILE, "Éclair", *(f"class {number}" for number in range(341))]
    write_list(tmp_path / "source.csv", classes, per_class=2, seed=0)
    write_list(tmp_path / "target.csv", classes, per_class=1, seed=1)
    train(tmp_path / "source.csv", tmp_path / "target.csv", run := tmp_path / "run", **{"data.unknown_classes": True})
    page.goto((run / "label.html").as_uri())
    keys = shown_classes(page)
    assert (set(keys), list(keys.values())[:10]) == ({*classes, "unknown"}, [*"123456789", ""])
    page.keyboard.press("4")
    page.keyboard.type("class 3\neclair\nunk\n/12")
    found = list(shown_classes(page))
    assert (found[0], set(found)) == ("class 12", {name for name in classes if "12" in name})
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    labels = [from_cell(row["label"]) for row in rows_of(save(page, tmp_path)[0])]
    assert labels[:6] == [list(keys)[3], "class 3", "Éclair", "unknown", found[1], ""]
    assert (run / "label.html").stat().st_size < 2e6


@full
def test_the_page_of_adapt_has_no_examples_and_its_command_runs_in_a_shell(page, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(*folders, "first")
    np.savez("new.npz", images=np.random.default_rng(0).integers(0, 255, (12, 20, 20, 3), np.uint8))
    assert main(["adapt", "first", "--input=new.npz", "--output=adapted", "--config.train.report=False"]) == 0
    page.goto((tmp_path / "adapted/label.html").as_uri())
    assert (page.locator("#classes img").count(), len(shown_classes(page))) == (0, 3)
    page.keyboard.type("123")
    file, command = save(page, tmp_path / "Downloads")
    assert list(rows_of(file)[0]) == list(rows_of(tmp_path / "adapted/to_label.csv")[0])
    monkeypatch.setenv("HOME", str(tmp_path))
    subprocess.run(["bash", "-c", command], cwd="/", check=True)
    (result,) = tmp_path.glob("adapted-labelled-*/result.json")
    assert json.loads(result.read_text())["images"] == {"source": 0, "target": 12, "labelled_target": 3}


@full
def test_a_run_that_goes_on_keeps_the_images_of_its_table(folders, tmp_path):
    train_and_evaluate(tiny_config(*folders), run := tmp_path / "run")
    lines = (run / "to_label.csv").read_text().splitlines()
    (run / "to_label.csv").write_text("\n".join([lines[0], *lines[:4:-1]]))
    train_and_evaluate(tiny_config(*folders, train__extra_steps=4), run)
    assert [",".join(cells) for cells in content_of(run)["lines"]] == lines[:4:-1]


@full
def test_in_a_bucket_the_page_has_the_originals(folders, bucket, tmp_path):
    train(folders[0], upload(folders[1], f"{bucket}/target"), f"{bucket}/run")
    content = content_of(download(f"{bucket}/run", tmp_path / "copy"))
    assert {pixels_of(image["picture"]).shape for image in content["images"]} == {(20, 24, 3)}
    assert content["command"]["workdir"] == f"{bucket}/run"
