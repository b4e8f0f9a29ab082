import json

import numpy as np
import pytest
from matplotlib import image

from dlscratch import load_mnist, plots
from dlscratch.models import SimpleConvNet
from tests.conftest import has_real_gpu
from tests.helpers import ROOT, STANDIN, assert_close, run_python

CH07 = ROOT / "chapters" / "ch07_cnn.py"


def quick_run(folder, *flags, **environment):
    output = run_python(CH07, "--quick", *flags, cwd=folder, **environment).stdout
    return output, json.loads((folder / "runs/ch07_cnn/metrics.json").read_text())


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any folder")
    return folder / "runs/ch07_cnn", *quick_run(folder)


def test_ch07_on_the_cpu(on_cpu):
    out, output, metrics = on_cpu
    assert all(
        text in output for text in ("device: cpu", "433,890", "tuned CPU kernels", "epoch 2/2")
    )
    assert (metrics["device"], metrics["tuned"]) == ("cpu", True) and metrics["seconds"] > 0
    for name in ("learning_curves", "filters", "confusion_matrix"):
        assert image.imread(out / f"{name}.png").std() > 0.02

    net, (_, (x, t)) = SimpleConvNet(), load_mnist(flatten=False)
    net.load_params(out / "model.npz")
    assert net.accuracy(x[:1000], t[:1000]) == metrics["test_accuracy"] > 0.85


def test_the_same_seed_gives_the_same_run(on_cpu, tmp_path):
    assert quick_run(tmp_path)[1]["history"] == on_cpu[2]["history"]
    assert quick_run(tmp_path, "--seed", "1")[1]["history"] != on_cpu[2]["history"]


@pytest.mark.parametrize("card", ["standin", pytest.param("real", marks=pytest.mark.gpu)])
def test_ch07_on_a_gpu(on_cpu, tmp_path, card):
    if card == "real" and not has_real_gpu():
        pytest.skip("needs a GPU")
    environment = {"PYTHONPATH": STANDIN} if card == "standin" else {}
    output, metrics = quick_run(tmp_path, "--device", "auto", **environment)
    assert "device: gpu (chosen automatically)" in output
    assert (metrics["device"], metrics["tuned"]) == ("gpu", False) and metrics[
        "test_accuracy"
    ] > 0.85
    assert_close(metrics["history"]["train_loss"][:3], on_cpu[2]["history"]["train_loss"][:3], 1e-3)


def test_the_books_recipe(tmp_path):
    _, metrics = quick_run(tmp_path, "--recipe", "book", "--epochs", "1", "--kernels", "never")
    losses = metrics["history"]["train_loss"]
    assert not metrics["tuned"] and len(losses) == 40
    assert losses[0] == pytest.approx(np.log(10), abs=0.01)  # tiny weights: all classes alike


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--epochs", "0"], "at least 1"),
        (["--lr", "nan"], "above 0"),
        (["--seed", "-1"], "from 0 to"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "gpu"], "CuPy is not installed"),
        (["--kernels", "fast"], "invalid choice"),
        (["--out", "cupy.py/results"], "cannot write"),
        (["--quick", "--lr", "1e30"], "lower learning rate"),
    ],
)
def test_trouble_gets_one_line(on_cpu, tmp_path, flags, cause):
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError(name='cupy')")
    result = run_python(CH07, *flags, cwd=tmp_path, check=False, PYTHONPATH=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0 and cause in line


def test_class_names_stay_text(tmp_path):
    figure = plots.confusion_matrix([0, 1, 1], [0, 0, 1], ["$5 or $^", r"$\nonsense$"])
    figure.savefig(tmp_path / "figure.png")
    assert figure.axes[0].get_title() == "1 mistakes in 3 images"
