import pytest

from uda_jax import InputError
from uda_jax.data.descriptions import class_texts

CLASSES = ["BackPack", "mel", "nv"]


def test_a_name_becomes_a_sentence():
    texts = class_texts("", ["back_pack", "BackPack", "03-back-pack", "7"])
    assert texts == [["this is a photo of a back pack"]] * 3 + [["this is a photo of a 7"]]


@pytest.mark.parametrize(
    "content",
    [
        b'label,text\nmel,"a dark, uneven spot"\nmel,a melanoma\nnv,a mole\n',
        b"My classes\r\n\r\nText;Label\r\na dark, uneven spot;MEL\r\n;\r\na melanoma;mel\r\na mole;nv\r\n;BackPack\r\n",
        "label\ttext\nmel\ta dark, uneven spot\nmel\ta melanoma\nnv\ta mole".encode("utf-16"),
    ],
)
def test_a_table_replaces_the_names_that_it_describes(tmp_path, content):
    (path := tmp_path / "classes.csv").write_bytes(content)
    expected = [["this is a photo of a back pack"], ["a dark, uneven spot", "a melanoma"], ["a mole"]]
    assert class_texts(str(path), CLASSES) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mel,a melanoma\n", "has no header"),
        ("label,text\n", "describes no class"),
        ("label,text\nmell,a melanoma\n", "line 2.*mel"),
        ("label,text\nmel,a dark, uneven spot\n", "line 2.*double quotes"),
        (None, "Cannot read"),
    ],
)
def test_a_table_that_cannot_be_used_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "classes.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        class_texts(str(tmp_path / "classes.csv"), CLASSES)
