"""A chapter's options, its output folder, and its errors."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import matplotlib
import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from dlscratch.backend import DeviceError
from dlscratch.cli._values import positive_int, seed_value
from dlscratch.config import get_config, seed, set_config
from dlscratch.datasets import load_mnist
from dlscratch.datasets._mnist import Split
from dlscratch.fast import KernelError
from dlscratch.training import DivergedError

_QUICK_TRAIN, _QUICK_TEST = 4000, 1000


class Chapter(argparse.ArgumentParser):
    """The options that all chapters share. Add the chapter's own, then call `start`."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, description=description)
        add = self.add_argument
        add("--device", help="cpu, gpu, gpu:1 or auto (default: $DLSCRATCH_DEVICE, else cpu)")
        add("--seed", type=seed_value, default=0, help="for weights and shuffles (default: 0)")
        add("--epochs", type=positive_int, help="passes over the training set")
        add("--quick", action="store_true", help="a short run on a little of the data")
        add("--kernels", choices=["auto", "always", "never"], help="tuned kernels (default: auto)")
        add("--data", choices=["mnist"], default="mnist", type=str.lower, help="the data set")
        add("--out", type=Path, metavar="DIR", help=f"for the results (default: runs/{name})")
        add("--show", action="store_true", help="also open the figures in windows at the end")

    def start(self) -> argparse.Namespace:
        """Read the command line, and set the device, the seed and the output folder from it."""
        self.options = options = self.parse_args()
        sys.excepthook = self._report
        if not options.show:
            matplotlib.use("agg")
        try:
            set_config(device=options.device, kernels=options.kernels)
            self.device = get_config().device
        except (ValueError, DeviceError) as error:
            self.error(str(error))
        is_chosen = (options.device or "").lower() == "auto"
        print(f"device: {self.device}{' (chosen automatically)' if is_chosen else ''}")
        seed(options.seed)

        self.out = (options.out or Path("runs", self.prog)).expanduser()
        try:  # now, and not after minutes of training
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            self.error(f"cannot write to the folder {self.out} ({error.strerror}); change --out")
        return options

    def load_data(self, flatten: bool = True) -> tuple[Split, Split]:
        """Return the training and test sets on the device, or the start of each with --quick."""
        (x_train, t_train), (x_test, t_test) = load_mnist(flatten=flatten)
        train, test = (_QUICK_TRAIN, _QUICK_TEST) if self.options.quick else (None, None)
        return (x_train[:train], t_train[:train]), (x_test[:test], t_test[:test])

    def save_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=110)
        if not self.options.show:
            plt.close(figure)

    def finish(self, **metrics: Any) -> None:
        """Write metrics.json, and show the figures if that was asked for."""
        metrics = {"device": self.device, "seed": self.options.seed} | metrics
        (self.out / "metrics.json").write_text(json.dumps(metrics) + "\n", encoding="utf-8")
        print(f"results are in {self.out}")
        if self.options.show:
            plt.show()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def _report(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Trouble from outside gets one line. A mistake in the code keeps its traceback."""
        if isinstance(error, DeviceError | KernelError | DivergedError | OSError):
            print(f"{self.prog}: {error}", file=sys.stderr)
        elif isinstance(error, MemoryError):
            print(f"{self.prog}: out of memory ({error}); try smaller batches", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print(f"{self.prog}: interrupted", file=sys.stderr)
        else:
            sys.__excepthook__(kind, error, trace)
