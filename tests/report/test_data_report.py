import dataclasses

from PIL import Image

from tests.support import load_domains
from uda_jax.data.settings import DataSettings
from uda_jax.report.contact_sheet import CAPTION, GAP, TILE, write_contact_sheet
from uda_jax.report.data_report import write_data_report


def test_an_empty_source_is_left_out_of_the_data_report_and_the_contact_sheet(folders, tmp_path):
    domains = load_domains(*folders, image_size=18)
    domains = dataclasses.replace(domains, sources=[domains.source.selection([])], classes=[*domains.classes, "zebra"])
    report = write_data_report(tmp_path, domains)
    assert report.startswith("Target: ")
    assert "Classes only in the model, not in the target: zebra" in report
    assert (tmp_path / "counts.csv").read_text().splitlines()[0] == "class,target"
    write_contact_sheet(tmp_path / "sheet.png", domains, DataSettings(image_size=16), frozen=True)
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.height == TILE + 2 * CAPTION + GAP
