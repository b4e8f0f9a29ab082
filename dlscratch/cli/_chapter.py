"""A chapter's options, its output folder, and its errors."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NoReturn

import matplotlib
import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from dlscratch._arrays import place
from dlscratch._bundled import bundled_folder
from dlscratch.backend import Array, DeviceError, _working_on
from dlscratch.cli._values import positive_int, seed_value
from dlscratch.config import get_config, seed, set_config
from dlscratch.datasets import load_mnist
from dlscratch.datasets._mnist import Split
from dlscratch.fast import KernelError
from dlscratch.network import Network
from dlscratch.training import DivergedError, Trainer

_QUICK_TRAIN, _QUICK_TEST = 4000, 1000
_WHERE_THEY_APPLY: dict[str, dict[str, Any]] = {
    "epochs": {"type": positive_int, "help": "passes over the training set"},
    "kernels": {"choices": ["auto", "always", "never"], "help": "tuned kernels (default: auto)"},
    "data": {"choices": ["mnist"], "default": "mnist", "type": str.lower, "help": "the data set"},
}


class Chapter(argparse.ArgumentParser):
    """The options that chapters share. Add the chapter's own, then call `start`.

    takes: which of --epochs, --kernels and --data apply to this chapter
    """

    def __init__(self, name: str, *takes: Literal["epochs", "kernels", "data"]) -> None:
        super().__init__(name)
        add = self.add_argument
        add("--device", help="cpu, gpu, gpu:1 or auto (default: $DLSCRATCH_DEVICE, else cpu)")
        add("--seed", type=seed_value, default=0, help="for weights and shuffles (default: 0)")
        add("--quick", action="store_true", help="a short run on a little of the data")
        add("--out", type=Path, metavar="DIR", help=f"for the results (default: runs/{name})")
        add("--show", action="store_true", help="also open the figures in windows at the end")
        for option in takes:
            add(f"--{option}", **_WHERE_THEY_APPLY[option])
        # In a notebook, the command line is the kernel's own.
        self._in_notebook = "ipykernel" in sys.modules and "-f" in sys.argv

    def start(self, *flags: str) -> argparse.Namespace:
        """Set the device, the seed and the output folder from `flags` and the command line."""
        command_line = [] if self._in_notebook else sys.argv[1:]
        self.options = options = self.parse_args([*flags, *command_line])
        if not self._in_notebook:
            sys.excepthook = self._report
            if not options.show:
                matplotlib.use("agg")
        plt.rcParams["figure.constrained_layout.use"] = True
        try:
            set_config(device=options.device, kernels=getattr(options, "kernels", None))
            self.device = get_config().device
        except (ValueError, DeviceError) as error:
            self.error(str(error))
        _working_on(self.device).__enter__()  # for good: lessons compute outside any network too
        is_chosen = (options.device or "").lower() == "auto"
        print(f"device: {self.device}{' (chosen automatically)' if is_chosen else ''}")
        seed(options.seed)

        self.out = (options.out or Path("runs", self.prog)).expanduser()
        try:  # now, and not after minutes of training
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            self.error(f"cannot write to the folder {self.out} ({error.strerror}); change --out")
        self._started = time.perf_counter()
        return options

    def epochs(self, full: int, quick: int = 1) -> int:
        """Return --epochs if it was given, else the number for a full or a quick run."""
        return self.options.epochs or (quick if self.options.quick else full)

    def array(self, values: ArrayLike) -> Array:
        """Return the values as a float64 array on the device."""
        return place(values, self.device, "float64")

    def load_data(self, flatten: bool = True) -> tuple[Split, Split]:
        """Return the training and test sets on the device, or the start of each with --quick."""
        (x_train, t_train), (x_test, t_test) = load_mnist(flatten=flatten)
        train, test = (_QUICK_TRAIN, _QUICK_TEST) if self.options.quick else (None, None)
        return (x_train[:train], t_train[:train]), (x_test[:test], t_test[:test])

    def shipped_weights(self, name: str) -> Path:
        return bundled_folder("datasets") / "weights" / name

    def save_model(self, net: Network) -> None:
        net.save_params(self.out / "model.npz")

    def save_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=110)
        if self._in_notebook:
            plt.show()
        elif not self.options.show:
            plt.close(figure)

    def finish(self, trainer: Trainer | None = None, /, **metrics: Any) -> None:
        """Write metrics.json, and show the figures if that was asked for."""
        known: dict[str, Any] = {"device": self.device, "seed": self.options.seed, "tuned": False}
        known["seconds"] = time.perf_counter() - self._started
        if trainer is not None:
            known["test_accuracy"], known["tuned"] = trainer.test_acc_list[-1], trainer.plan.tuned
            known["history"] = {
                "train_loss": trainer.train_loss_list,
                "train_accuracy": trainer.train_acc_list,
                "test_accuracy": trainer.test_acc_list,
            }
        text = json.dumps(known | metrics, default=float)
        (self.out / "metrics.json").write_text(text + "\n", encoding="utf-8")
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
