import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mcu_core as mcu
from tests.support.fuzzing import damaged

pytestmark = pytest.mark.filterwarnings("ignore::mcu_core.base.errors.McuWarning")


def spec(*shape, name="x", dtype="float32", **more):
    return mcu.TensorSpec(name, shape, dtype, tuple(range(len(shape))), "int8", **more)


def read(path, *specs, **more):
    samples = [sample.inputs for sample in mcu.Dataset.open(path, specs, **more)]
    return [np.concatenate(column) for column in zip(*samples, strict=True)]


PIXELS = np.random.default_rng(0).integers(0, 256, (5, 3, 4, 6)).astype(np.float32)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize(
    "stored",
    [
        PIXELS.astype(np.float64), PIXELS.astype(np.uint8), PIXELS.astype(">f4"), PIXELS[:, None],
        np.asfortranarray(PIXELS), PIXELS.transpose(0, 2, 3, 1),
    ],
    ids=["float64", "uint8", "big-endian", "batch axis", "fortran", "nhwc"],
)  # fmt: skip
def test_arrays_read_the_same_however_they_were_saved(tmp_path, stored, suffix):
    path = tmp_path / f"my dätä{suffix}"
    (np.save if suffix == ".npy" else np.savez_compressed)(path, stored)
    (found,) = read(path, spec(1, 3, 4, 6))
    np.testing.assert_array_equal(found, PIXELS, strict=True)


def test_a_folder_of_arrays_is_read_in_natural_order(tmp_path):
    for index in range(11):
        np.save(tmp_path / f"sample{index}.npy", np.full((1, 2) if index % 2 else 2, index))
    (tmp_path / "notes.txt").write_text("stray")
    assert read(tmp_path, spec(1, 2))[0][:, 0].tolist() == list(range(11))


def test_keys_match_inputs_by_name_then_by_shape(tmp_path):
    np.savez(tmp_path / "named.npz", b=np.ones((3, 2)), labels=[2, 0, 1], a=np.zeros((3, 2)))
    a, b = read(tmp_path / "named.npz", spec(1, 2, name="a"), spec(1, 2, name="b"))
    assert (a.sum(), b.sum()) == (0, 6)
    np.savez(tmp_path / "other.npz", wide=np.ones((3, 4)), narrow=np.zeros((3, 2)))
    a, b = read(tmp_path / "other.npz", spec(1, 2, name="a"), spec(1, 4, name="b"))
    assert (a.sum(), b.sum()) == (0, 12)
    with pytest.raises(mcu.McuError, match="keys p, q"):
        read(tmp_path / "named.npz", spec(1, 2, name="p"), spec(1, 2, name="q"))


def test_a_last_partial_batch_is_filled_and_marked():
    data = mcu.Dataset.open({"x": np.ones((5, 2)), "labels": np.arange(5)}, [spec(2, 2)])
    assert [(sample.rows, sample.labels.tolist()) for sample in data][1:] == [(2, [2, 3]), (1, [4])]


def test_subsets_are_seeded():
    data = mcu.Dataset.open(np.arange(50.0), [spec(1, 1)])
    picks = [[s.inputs[0].item() for s in data.subset(5, seed)] for seed in (1, 1, 2)]
    assert picks[0] == picks[1] != picks[2]
    assert len(set(picks[0])) == 5


@pytest.mark.parametrize(
    ("values", "model", "cause"),
    [
        (np.zeros((0, 2)), spec(1, 2), "empty"),
        (np.array([[1, np.nan]]), spec(1, 2), "NaN"),
        (np.array([[1, 1e300]]), spec(1, 2), "infinity"),
        (np.zeros((4, 3)), spec(1, 2), r"shape \(4, 3\)"),
        (np.zeros((1, 3, 4, 6)), spec(1, 1, 4, 6), "does not fit"),
        (np.array([[0.5, 1]]), spec(1, 2, dtype="uint8"), "whole numbers"),
        (np.array([[300, 1]]), spec(1, 2, dtype="uint8"), "whole numbers"),
        (np.array([["a", "b"]]), spec(1, 2), "real numbers"),
        (np.array([[None, 1]]), spec(1, 2), "pickled"),
    ],
)
def test_bad_arrays_name_the_cause(tmp_path, values, model, cause):
    np.save(tmp_path / "bad.npy", values)
    with pytest.raises(mcu.McuError, match=cause):
        read(tmp_path / "bad.npy", model)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3\n4,5e-1,6\n",
        "a,b,c\r\n1.5,-2,3\r\n\r\n,,\r\n4,0.5,6\r\n",
        "\ufeff1.5,-2,3\n4,0.5,6",
        "Sensor log, 2024\n\na,b,c\n1.5,-2,3\n4,0.5,6\n",
        "Sensor log;;\na;b;c\n1,5;-2;3\n4;0,5;6\n",
        "sep=;\n1,5;-2,0;3,0\n4,0;0,5;6,0\n",
        '"1,5","-2","3"\n"4","0,5","6"\n',
        "1.5\t-2\t3\n4\t0.5\t6\n",
        "# x y z\n 1.5  -2 3\n4 0.5   6\n",
        ",0,1,2\n0,1.5,-2,3\n1,4,0.5,6\n",
        "a,b,c,label\ng,g,g,-\n1.5,-2,3,0\n4,0.5,6,1\n",
        "0,1,2\n1.5,-2,3\n4,0.5,6\n",
        "a,Label,b,c\n1.5,cat,-2,3\n4,dog,0.5,6\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tables_as_people_save_them(tmp_path, text, encoding):
    text = text.removeprefix("\ufeff") if encoding == "utf-16" else text
    (tmp_path / "table.CSV").write_bytes(text.encode(encoding))
    assert read(tmp_path / "table.CSV", spec(1, 3))[0].tolist() == [[1.5, -2, 3], [4, 0.5, 6]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,oops,3\n4,5,6\n", "line 1: 'oops'"),
        ("1,2,3\n4,,6\n", "line 2: a cell is empty"),
        ("1,2,3\n4,5\n", "line 2, has 2 cells"),
        ("1,2\n4,5,6\n", "line 2, has 3 cells"),
        ("1.234;2,5;3\n", "thousands"),
        ("1,234;2;3\n", "thousands"),
        ("850;7;3\n1.173;5;6\n", "thousands"),
        ("label,a,b,c\nup,1,2,3\nTotal,1,2,3\n", "labelled 'Total'"),
        ("1,2,3,0\n", "4 columns"),
        ("label,a,b,c\n0,1,2,\n", "line 2, has 3 cells"),
        ("1,2,nan\n", "NaN"),
        ("a,b,c\n", "no rows"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, cause):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(mcu.McuError, match=cause):
        read(tmp_path / "table.csv", spec(1, 3))


def test_image_folders_as_people_have_them(tmp_path):
    grey = Image.new("RGB", (6, 4), (51, 51, 51))
    pictures = {
        "cat/a.PNG": grey, "cat/b.bmp": grey.convert("L"), "dog/c.png": grey.convert("RGBA"),
        "dog/d.gif": grey.convert("P"), "dog/e.JPG": grey.resize((20, 9)),
        "dog/f.png": Image.fromarray(np.full((4, 6), 51 * 257, np.uint16)),
    }  # fmt: skip
    for name, picture in pictures.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(tmp_path / name)
    for stray in ("Thumbs.db", "cat/._a.PNG", ".DS_Store"):
        (tmp_path / stray).write_bytes(b"stray")
    np.testing.assert_allclose(read(tmp_path, spec(1, 3, 4, 6))[0], np.full((6, 3, 4, 6), 0.2))
    assert (read(tmp_path, spec(1, 4, 6, 3, dtype="uint8"))[0] == 51).all()
    assert (read(tmp_path, spec(1, 1, 4, 6, scale=1.0, zero_point=-128))[0] == 51).all()
    data = mcu.Dataset.open(tmp_path, [spec(1, 3, 4, 6)])
    assert (data.classes, data.labels.tolist()) == (("cat", "dog"), [0, 0, 1, 1, 1, 1])
    with pytest.raises(mcu.McuError, match="--preprocess imagenet"):
        read(tmp_path, spec(1, 3, 4, 6, scale=0.02))


def test_the_imagenet_preset_resizes_crops_and_normalises(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 450, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    resized = np.asarray(Image.fromarray(pixels).resize((384, 256), Image.Resampling.BILINEAR))
    expected = (resized[16:240, 80:304] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    (found,) = read(tmp_path, spec(1, 3, 224, 224), preprocess="imagenet")
    np.testing.assert_allclose(found[0], expected.transpose(2, 0, 1), atol=1e-5)


def _saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


CLEAN = {
    "npy": _saved(lambda file: np.save(file, np.ones((2, 1, 2, 2)))),
    "npz": _saved(lambda file: np.savez_compressed(file, x=np.ones((2, 2, 2)), labels=[0, 1])),
    "csv": b"title\na;b;c;d;label\n1,5;2;3;4;0\n5;6;7;8;1\n",
    "wav": _saved(lambda file: soundfile.write(file, np.zeros(4), 8000, format="WAV")),
    "tif": _saved(
        lambda file: (page := Image.new("L", (2, 2))).save(
            file, "tiff", save_all=True, append_images=[page]
        )
    ),
    "png": _saved(lambda file: Image.new("L", (2, 2)).save(file, "png")),
}


@pytest.mark.parametrize("suffix", CLEAN)
@settings(derandomize=True, deadline=None, max_examples=200)
@given(data=st.data())
def test_damaged_files_load_or_are_refused(tmp_path_factory, suffix, data):
    path = tmp_path_factory.getbasetemp() / f"damaged.{suffix}"
    path.write_bytes(data.draw(damaged(CLEAN[suffix])))
    try:
        shape = (4,) if suffix == "wav" else (1, 2, 2)
        assert read(path, spec(1, *shape))[0].shape[1:] == shape
    except mcu.McuError as error:
        assert path.name in str(error)
