"""Drawings and photos, from the file to the answer."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dlscratch import Trainer, load_mnist, seed
from dlscratch.datasets import DataError, read_digit
from dlscratch.models import SimpleConvNet, TwoLayerNet
from dlscratch.schedules import cosine
from tests.data_files import picture
from tests.helpers import run_python


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    seed(0)
    train, (x, t) = load_mnist(flatten=False)
    net = SimpleConvNet(conv_param={"filter_num": 16}, weight_init_std="he")
    Trainer(net, *train, x, t, 1, 50, "adam", {"lr": 0.01}, 1, False, schedule=cosine()).train()
    net.save_params(path := tmp_path_factory.mktemp("model") / "model.npz")
    return net, path, x[:, 0], t


def drawn(digit, rng):
    """How much ink covers each pixel of a larger page, with the digit somewhere on it."""
    size = rng.integers(50, 130)
    page, (top, left) = np.zeros((150, 200)), rng.integers([150 - size, 200 - size])
    large = Image.fromarray(digit).resize((size, size), Image.Resampling.BICUBIC)
    page[top : top + size, left : left + size] = np.clip(large, 0, 1)
    return page


def as_bytes(values):
    return np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)


def photo(ink, rng):
    """Blue on grainy, unevenly lit paper with a speck, and turned as a phone stores it."""
    ink[2, 2] = 1
    light = np.linspace(0.55, 0.9, ink.shape[1])[:, None]
    colours = light * (1 - ink[..., None] * [0.9, 0.8, 0.4]) + rng.normal(0, 0.015, (*ink.shape, 3))
    (exif := Image.Exif())[0x0112] = 6
    return picture(np.rot90(as_bytes(colours)), "JPEG", exif=exif)


def on_a_desk(ink, rng):
    page = np.pad(0.9 - 0.5 * ink, ((8, 8), (45, 8)), constant_values=0.9)
    rows, columns = np.indices(page.shape)
    page[columns < 30 - rows / 10] = 0.1  # darker than the pencil, and not quite straight
    return picture(as_bytes(page + rng.normal(0, 0.01, page.shape)), "JPEG")


def in_a_frame(ink, _):
    return picture(as_bytes(np.pad(1 - np.pad(ink, 8), 2, constant_values=0.5)))


STYLES = {
    "dark on light": lambda ink, _: picture(as_bytes(1 - ink)),
    "light on dark": lambda ink, _: picture(as_bytes(ink)),
    "black on nothing": lambda ink, _: picture(as_bytes(np.dstack([0 * ink] * 3 + [ink]))),
    "white on nothing": lambda ink, _: picture(as_bytes(np.dstack([0 * ink + 1, ink]))),
    "16 bits": lambda ink, _: picture((60000 - 50000 * ink).astype(np.uint16)),
    "photo": photo,
    "on a desk": on_a_desk,
    "in a frame": in_a_frame,
}


@pytest.mark.parametrize("style", STYLES)
def test_digits_on_a_page_are_read(trained, tmp_path, style):
    (net, _, digits, labels), rng = trained, np.random.default_rng(0)
    count, seen = 400 if style == "dark on light" else 100, []
    for digit in digits[:count]:
        (tmp_path / "digit").write_bytes(STYLES[style](drawn(digit, rng), rng))
        seen.append(read_digit(tmp_path / "digit"))
    assert (seen[0].shape, seen[0].dtype) == ((1, 1, 28, 28), np.float32)
    assert net.accuracy(np.concatenate(seen), labels[:count]) >= 0.97


def test_a_tight_crop_and_a_blank_page(tmp_path):
    stroke = np.full((60, 14), 255, np.uint8)
    stroke[:, 4:10] = 0
    (tmp_path / "one.png").write_bytes(picture(stroke))
    lit = read_digit(tmp_path / "one.png")[0, 0] > 0.5
    assert (lit.any(axis=1).sum(), lit.any(axis=0).sum()) == (20, 2)
    (tmp_path / "blank.png").write_bytes(picture(np.full((9, 9), 200, np.uint8)))
    with pytest.raises(DataError, match=r"blank\.png is blank"):
        read_digit(tmp_path / "blank.png")


def test_the_command_reads_what_it_can(trained, tmp_path):
    _, model, digits, _ = trained
    for name, digit in zip(["a $^$.png", "b.png"], digits, strict=False):
        (tmp_path / name).write_bytes(picture(as_bytes(1 - drawn(digit, np.random.default_rng(0)))))
    (tmp_path / "notes.png").write_text("hello")
    arguments = model, "a $^$.png", "notes.png", "b.png", "--top", 2, "--seen", "seen.png"
    result = run_python("-m", "dlscratch", "predict", *arguments, cwd=tmp_path, check=False)
    first, second = result.stdout.splitlines()
    assert first.startswith("a $^$.png: 7 (") and second.startswith("b.png: 2 (")
    assert first.count("%") == 2 and result.returncode == 1
    assert (
        result.stderr == "dlscratch: notes.png is not a picture that can be read; save it as PNG\n"
    )
    assert np.std(Image.open(io.BytesIO((tmp_path / "seen.png").read_bytes()))) > 20


def test_a_model_of_other_pictures_gets_them_only_resized(tmp_path):
    net = TwoLayerNet(3 * 4 * 5, 3, 3)
    net.params = {"W1": np.repeat(np.eye(3), 20, axis=0), "W2": np.eye(3)}
    net.info |= {"class_names": ["red", "green", "blue"], "image_shape": [3, 4, 5]}
    net.save_params(tmp_path / "model.npz")
    Image.new("RGB", (50, 70), "green").save(tmp_path / "leaf.jpg")
    output = run_python("-m", "dlscratch", "predict", "model.npz", "leaf.jpg", cwd=tmp_path).stdout
    assert output.startswith("leaf.jpg: green (100.0%)")


def test_a_model_knows_whether_it_was_trained_on_digits(trained, tmp_path):
    x, t = np.random.rand(20, 784), np.arange(20) % 2
    TwoLayerNet(784, 3, 2).save_params(tmp_path / "unknown.npz")
    Trainer(net := TwoLayerNet(784, 3, 2), x, t, x, t)
    net.save_params(tmp_path / "noise.npz")
    assert trained[0].info["like_mnist"] and not net.info["like_mnist"]

    Image.new("L", (9, 9)).save(tmp_path / "a.png")  # as a digit, it would be refused
    noise, unknown = (
        run_python("-m", "dlscratch", "predict", model, "a.png", cwd=tmp_path, check=False)
        for model in ("noise.npz", "unknown.npz")
    )
    assert (noise.returncode, noise.stderr) == (0, "")
    assert "--prepare resize" in unknown.stderr and "is blank" in unknown.stderr


@pytest.mark.parametrize("is_inverted", [False, True])
def test_digits_cropped_to_their_ink(trained, tmp_path, is_inverted):
    (net, _, digits, labels), seen = trained, []
    for digit in digits[:100]:
        ink = np.asarray(Image.fromarray(digit).resize((140, 140))) > 0.5
        ink = ink[np.ix_(ink.any(axis=1), ink.any(axis=0))]
        (tmp_path / "digit").write_bytes(picture(as_bytes(ink != is_inverted)))
        seen.append(read_digit(tmp_path / "digit"))
    assert net.accuracy(np.concatenate(seen), labels[:100]) >= 0.95


def test_a_fine_pen_is_made_bold(tmp_path):
    page = Image.new("L", (1500, 1500), "white")
    ImageDraw.Draw(page).line([(300, 200), (1100, 200), (600, 1300)], "black", 3)
    page.save(tmp_path / "seven.png")
    assert 50 < read_digit(tmp_path / "seven.png").sum() < 120
