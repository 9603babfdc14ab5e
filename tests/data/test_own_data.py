"""Several sources, a test set, and tfds datasets by name."""

import shutil

import grain
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from tests.support import CLASSES, assert_same_images_and_labels, load_domains, upload, write_class_folders
from uda_jax import InputError

pytestmark = pytest.mark.usefixtures("no_network")
COLOURS = {"red": (200, 0, 0), "blue": (0, 0, 200), "green": (0, 200, 0)}  # Not in the order of `CLASSES`.


class PlainColours(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(encoding_format="png"),
            "colour": tfds.features.ClassLabel(names=list(COLOURS)),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(12, labelled=True), "test": self._generate_examples(5, labelled=False)}

    def _generate_examples(self, count, labelled):
        for index, name in enumerate((list(COLOURS) * count)[:count]):
            photo = Image.new("RGB", (4 + index, 5), COLOURS[name])
            yield index, {"photo": photo, "colour": name if labelled else -1}


def test_several_sources_in_any_order_equal_one_folder_of_them_all(folders, tmp_path):
    other = write_class_folders(tmp_path / "one, two", per_class=2, seed=5, classes=["blue", "yellow"])
    for folder in (folders[0], other):
        shutil.copytree(folder, tmp_path / "merged", dirs_exist_ok=True)
    expected = load_domains(tmp_path / "merged", folders[1])
    for names in (f"{folders[0]},{other}", f"{other}, {folders[0]},"):
        domains = load_domains(names, folders[1])
        assert domains.classes == [*CLASSES, "yellow"]
        assert_same_images_and_labels(domains.source, expected.source)


def test_sources_share_classes_by_name(folders, tmp_path, caplog):
    other = write_class_folders(tmp_path / "other", per_class=1, seed=5, classes=["BLUE", "Red"])
    assert load_domains(f"{folders[0]},{other}", folders[1]).classes == list(CLASSES)
    assert not caplog.text
    apart = write_class_folders(tmp_path / "apart", per_class=1, seed=5, classes=["0", "1"])
    load_domains(f"{folders[0]},{apart}", folders[1])
    assert "apart shares no class with the sources before it" in caplog.text
    with pytest.raises(InputError, match="twice"):
        load_domains(f"{other},{other}", folders[1])


def assert_labels_are_the_colours(domain):
    assert [COLOURS[label] for label in domain.labels] == [tuple(image[0, 0]) for image in domain.pixels[:]]


def test_a_tfds_dataset_is_prepared_in_the_cache_and_matches_by_name(folders, tmp_path):
    domains = load_domains(folders[0], "tfds:plain_colours", target_test="tfds:plain_colours")
    assert sorted(domains.target.paths) == sorted(f"plain_colours/train/{index}" for index in range(12))
    assert_labels_are_the_colours(domains.target)
    assert list(domains.test.labels) == [None] * 5
    assert not (tmp_path / "tensorflow_datasets").exists()


def test_a_prepared_tfds_dataset_is_read_from_a_bucket(folders, tmp_path, bucket):
    builder = PlainColours(data_dir=tmp_path / "mine", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    domains = load_domains("tfds:plain_colours", folders[1], root=upload(tmp_path / "mine", f"{bucket}/tfds"))
    assert_labels_are_the_colours(domains.source)
    assert not list(tmp_path.glob("*cache/*/tfds"))


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_prepared_tfds_dataset_is_read_where_it_lies(folders, tmp_path, file_format):
    builder = PlainColours(data_dir=tmp_path / "mine", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if file_format == "tfrecord":  # tfds writes these only with TensorFlow.
        for path in tmp_path.glob("mine/*/*/*.array_record-*"):
            writer = RecordWriter(str(path).replace(".array_record-", ".tfrecord-"))
            for record in grain.sources.ArrayRecordDataSource(str(path)):
                writer.write(record)
            writer.close()
            path.unlink()
        (info,) = tmp_path.glob("mine/*/*/dataset_info.json")
        info.write_text(info.read_text().replace("array_record", "tfrecord"))
    before = set((tmp_path / "mine").rglob("*"))
    domains = load_domains("tfds:plain_colours:1.0.0", "tfds:plain_colours@train[2:9]", root=tmp_path / "mine")
    assert (domains.classes, len(domains.source.paths), len(domains.target.paths)) == (list(CLASSES), 12, 7)
    assert_labels_are_the_colours(domains.source)
    assert_labels_are_the_colours(domains.target)
    assert set((tmp_path / "mine").rglob("*")) == before
    assert not list((tmp_path / "cache").glob("*/tfds"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("plain_colors", "Did you mean 'plain_colours'"),
        ("plain_colours@trian", "split of plain_colours in data.source: 'trian'. Did you mean 'train'"),
        ("plain_colours@test", "not every image .* has a label"),
        ("plain_colours/large", "tfds could not prepare plain_colours/large"),
        ("ag_news_subset", "cannot tell which of ag_news_subset's features is the image"),
    ],
)
def test_a_tfds_name_that_will_not_do_is_explained(folders, name, message):
    with pytest.raises(InputError, match=message):
        load_domains(f"tfds:{name}", folders[1])
