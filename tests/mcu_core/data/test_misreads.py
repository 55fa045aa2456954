"""Files that look like one thing and are another: each gives its right values, or says why not."""

import warnings

import numpy as np
import pytest
from PIL import Image

import mcu_core as mcu
from mcu_core.base.errors import McuWarning
from tests.mcu_core.data.test_files import read, spec

pytestmark = pytest.mark.filterwarnings("ignore::mcu_core.base.errors.McuWarning")

FRACTIONS = np.random.default_rng(0).random((6, 4)).round(3)
COUNTS = np.random.default_rng(1).integers(0, 900, (6, 4))


def table(tmp_path, top, rows=()):
    lines = [top, *(",".join(map(str, row)) for row in rows)]
    (tmp_path / "table.csv").write_text("\n".join(lines) + "\n")
    return tmp_path / "table.csv"


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("410,435,460,485", FRACTIONS),
        ("410.5,436,460.2,490", FRACTIONS),
        ("Spectra\n410,435,460,485", FRACTIONS),
        ("1,2,3,4", FRACTIONS),
        ("0,1", FRACTIONS[:, :2]),
        ("2021,2022,2023,2024", COUNTS // 9),
    ],
)
def test_a_header_of_numbers_is_left_out_with_a_warning(tmp_path, header, rows):
    with pytest.warns(McuWarning, match="taken as a header"):
        (found,) = read(table(tmp_path, header, rows), spec(1, rows.shape[1]))
    np.testing.assert_allclose(found, rows)


@pytest.mark.parametrize(
    ("first", "rows"),
    [
        ("0,1,2,3", COUNTS),
        ("1,2,3,4", COUNTS),
        ("410,435,460,485", COUNTS),
        ("0,1", COUNTS[:, :2]),
        ("0", FRACTIONS[:, :1]),
    ],
)
def test_an_unclear_first_row_is_refused_and_both_remedies_work(tmp_path, first, rows):
    model = spec(1, rows.shape[1])
    with pytest.raises(mcu.McuError, match=r"line 1 .* may be a header.*'# '.*column names"):
        read(table(tmp_path, first, rows), model)
    np.testing.assert_allclose(read(table(tmp_path, f"# {first}", rows), model)[0], rows)
    names = ",".join("abcd"[: rows.shape[1]])
    assert len(read(table(tmp_path, f"{names}\n{first}", rows), model)[0]) == 1 + len(rows)


@pytest.mark.parametrize(("first", "rows"), [("0", COUNTS[:, :1]), ("90,7,80,9", FRACTIONS)])
def test_an_odd_first_row_is_kept_with_a_warning(tmp_path, first, rows):
    with pytest.warns(McuWarning, match="may be a header"):
        assert len(read(table(tmp_path, first, rows), spec(1, rows.shape[1]))[0]) == 7


@pytest.mark.parametrize(
    "rows", [FRACTIONS, COUNTS, np.arange(12).reshape(3, 4), np.eye(4), np.sort(COUNTS)]
)
def test_plain_samples_need_no_header(tmp_path, rows):
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(read(table(tmp_path, "", rows), spec(1, 4))[0], rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label,a,b,c,d\nwalk,1,2,3,\nwalk,1,2,3,\nrun,1,2,3,4\nrun,1,2,3,4", "line 2, has 4"),
        ("label,a,b,c,d\nwalk,1,2,3,\nwalk,1,2,3,", "line 2, has 4"),
        ("label,a,b,c,d\nwalk,,,,\nwalk,1,2,3,4", "line 2, has 1"),
        ("label,a,b,c,d\nwalk,NA,NA,NA,NA\nwalk,1,2,3,4", "line 2: 'NA'"),
        ("a,b,c,d\nNA,2,3\n1,2,3,4", "line 2, has 3"),
        ("#N/A,2,3,4\n1,2,3,4", "line 1: '#N/A'"),
        ("label,a,b,c,d\nrun,1,2,3,4\n,1,2,3,4", "line 3, has no label"),
    ],
)
def test_a_faulty_first_sample_is_not_taken_for_a_title(tmp_path, text, cause):
    with pytest.raises(mcu.McuError, match=cause):
        read(table(tmp_path, text), spec(1, 4))


@pytest.mark.parametrize(
    "text",
    [
        "# label,a,b\n1,0.5,2\n0,3,4\n# the end",
        "#label,a,b\n1,0.5,2\n0,3,4",
        "# label,a,b\n1.0e+00 5.0e-01 2.0e+00\n0.0e+00 3.0e+00 4.0e+00",
        "# each class has 2 rows\n# a b label\n0.5 2 1\n3 4 0",
        "1,2,label\n0.5,2,1\n3,4,0",
        ",410,435,class\n0,0.5,2,1\n1,3,4,0",
        "#,a,b,label\n1,0.5,2,1\n2,3,4,0",
        "Rate,100\na,b,label\n0.5,2,target\n3,4,other",
    ],
)
def test_headers_that_name_the_labels(tmp_path, text):
    path = table(tmp_path, text)
    assert read(path, spec(1, 2))[0].tolist() == [[0.5, 2], [3, 4]]
    assert mcu.Dataset.open(path, [spec(1, 2)]).labels.tolist() == [1, 0]


def test_spellings_of_a_class_are_one_class(tmp_path):
    names = ["Run", "idle", "run", "RUN", "sit  down", "Sit down"]
    np.savez(tmp_path / "data.npz", x=np.ones((6, 1)), labels=names)
    for path in (table(tmp_path, "label,a", [(x, 1) for x in names]), tmp_path / "data.npz"):
        with pytest.warns(McuWarning, match="'RUN' and 'Run' and 'run' were taken as one"):
            data = mcu.Dataset.open(path, [spec(1, 1)])
        assert (data.labels.tolist(), len(data.classes)) == ([1, 0, 1, 1, 2, 2], 3)


def test_single_letters_keep_their_case(tmp_path):
    data = mcu.Dataset.open(table(tmp_path, "label,x\na,1\nA,2"), [spec(1, 1)])
    assert data.classes == ("A", "a")


GREY = np.array([[0, 51, 255], [255, 102, 0]], np.uint8)


def inked(shade):
    return Image.fromarray(np.dstack([np.full((2, 3, 3), shade, np.uint8), GREY]))


@pytest.mark.parametrize(
    ("name", "picture", "expected"),
    [
        ("a.tif", Image.fromarray(GREY.astype(np.int32)), GREY),
        ("a.png", Image.fromarray(GREY.astype(np.uint16)), GREY),
        ("a.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("a.png", inked(0), 255 - GREY),
        ("a.png", inked(0).convert("LA"), 255 - GREY),
        ("a.png", inked(255), GREY),
    ],
)
def test_wide_and_transparent_pixels(tmp_path, name, picture, expected):
    picture.save(tmp_path / name)
    (found,) = read(tmp_path / name, spec(1, 1, 2, 3), preprocess="raw")
    np.testing.assert_array_equal(found[0, 0], expected)


def test_pixels_past_16_bits_are_refused(tmp_path):
    Image.fromarray(GREY.astype(np.int32) - 9).save(tmp_path / "a.tif")
    with pytest.raises(mcu.McuError, match="from -9 to 246"):
        read(tmp_path / "a.tif", spec(1, 1, 2, 3))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_each_page_is_a_sample_of_its_folders_class(tmp_path, suffix):
    first, *others = (Image.new("L", (3, 2), shade) for shade in (10, 20, 30))
    for name, pages in (("a", others), ("b", [])):
        (tmp_path / name).mkdir()
        first.save(tmp_path / name / f"stack.{suffix}", save_all=True, append_images=pages)
    data = mcu.Dataset.open(tmp_path, [spec(1, 1, 2, 3)], "raw")
    assert [sample.inputs[0].mean() for sample in data] == [10, 20, 30, 10]
    assert data.labels.tolist() == [0, 0, 0, 1]
