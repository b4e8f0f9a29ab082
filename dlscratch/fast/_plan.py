"""`accelerate`: deciding, at each call, between the tuned code and the textbook code."""

import functools
import importlib
import sys
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dlscratch.backend import Array, _working_on, device_of
from dlscratch.config import _validated, get_config
from dlscratch.fast._tuned import TunedNetwork
from dlscratch.layers._protocol import takes_mode
from dlscratch.network import Network, _in_batches
from dlscratch.optimizers import clip_gradients

_METHODS = ("predict", "loss", "accuracy", "gradient")


class KernelError(RuntimeError):
    """kernels="always" was asked for, but the tuned kernels cannot be used."""


def accelerate(net: Any, kernels: str | None = None) -> "Plan":
    """Return a plan that computes what `net` does, on the same layers and weights, but faster.

    kernels: "auto", "always" or "never"; the configured setting by default
    """
    if isinstance(net, Plan):
        net = net.network
    return Plan(net, _validated(None, None, kernels).get("kernels") or get_config().kernels)


class Plan:
    """Has the methods of its `network`, and `step`. It follows later changes to the network."""

    def __init__(self, network: Any, kernels: str) -> None:
        if missing := [
            name for name in ("params", "gradient", "loss") if not hasattr(network, name)
        ]:
            raise TypeError(
                f"expected a network, but this {type(network).__name__} has no {missing[0]}; "
                "to make one from layers, use Network([...])"
            )
        self.network, self._mode = network, kernels
        self._cached: TunedNetwork | None = None
        self._tuned_network()

    def predict(self, x: ArrayLike, train_flg: bool = False) -> Array:
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.predict(x, train_flg)
        return _in_mode(self.network.predict, train_flg, x)

    def loss(self, x: ArrayLike, t: ArrayLike, train_flg: bool = False) -> Array:
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.loss(x, t, train_flg)
        return _in_mode(self.network.loss, train_flg, x, t)

    def accuracy(self, x: ArrayLike, t: ArrayLike, batch_size: int = 100) -> float:
        if not is_plain_network(self.network):
            return self.network.accuracy(x, t)
        return self.network._accuracy_of(_in_batches(self.predict, x, batch_size), t)

    def gradient(self, x: ArrayLike, t: ArrayLike) -> dict[str, Array]:
        """Return new arrays, which the caller may keep."""
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.loss_and_gradient(x, t)[1]
        return self.network.gradient(x, t)

    def step(
        self, x: ArrayLike, t: ArrayLike, optimizer: Any, max_grad_norm: float | None = None
    ) -> Array:
        """Train on one batch. Return its loss before the update, as a 0-d array on the device."""
        if tuned := self._tuned_network():
            with tuned.running():
                return np.asarray(tuned.step(x, t, optimizer, max_grad_norm))

        loss, grads = self._loss_and_gradient(x, t)
        self._update(optimizer, grads, max_grad_norm)
        return np.asarray(loss) if device_of(loss) == "cpu" else loss

    @property
    def tuned(self) -> bool:
        """Whether tuned kernels run any of the layers."""
        tuned = self._tuned_network()
        return tuned is not None and tuned.has_tuned_layers

    def explain(self) -> str:
        """Say which code runs each layer, or why the textbook code runs them all."""
        if tuned := self._tuned_network():
            threads, lanes = tuned.kernels.thread_count(), tuned.kernels.LANES
            cores = f"{threads} thread{'s' * (threads > 1)}"
            return f"tuned CPU kernels ({cores}, {lanes} floats wide)\n{tuned.explain()}"
        return f"textbook code: {self._obstacle()}"

    def _loss_and_gradient(self, x: ArrayLike, t: ArrayLike) -> tuple[Array, dict[str, Array]]:
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.loss_and_gradient(x, t)
        if is_plain_network(self.network):
            return self.network._loss_and_gradient(x, t)
        grads = self.network.gradient(x, t)
        return self.network.loss(x, t), grads

    def _update(self, optimizer: Any, grads: dict[str, Array], max_norm: float | None) -> None:
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.update(optimizer, grads, max_norm)
        with _working_on(device_of(next(iter(grads.values()), None))):
            if max_norm is not None:
                grads = clip_gradients(grads, max_norm)
            optimizer.update(self.network.params, grads)

    def _tuned_network(self) -> TunedNetwork | None:
        if obstacle := self._obstacle():
            if self._mode == "always":
                raise KernelError(f'kernels="always" cannot be met: {obstacle}')
            return None
        if self._cached is None or self._cached.inventory is not self.network._inventory:
            self._cached = TunedNetwork(self.network, _cpu_kernels(), self._report_mismatch)
        return self._cached

    def _obstacle(self) -> str | None:
        if self._mode == "never":
            return 'kernels is set to "never"'
        if not is_plain_network(self.network):
            return (
                f"{type(self.network).__name__} has its own {', '.join(_own_methods(self.network))}"
            )
        device, dtype = self.network._place()
        if device != "cpu":
            return "the GPU runs the layers on CuPy, and has no tuned kernels"
        if dtype != np.float32:
            return f"the tuned kernels are for float32, and this network is {dtype}"
        if isinstance(missing := _cpu_kernels(), str):
            if self._mode == "auto":
                _say_once(f"dlscratch: running the textbook code, because {missing}")
            return missing
        return None

    def _report_mismatch(self, what: str) -> None:
        message = f"the tuned kernels differ from the textbook code of {what} (was it edited?)"
        if self._mode == "always":
            raise KernelError(message)
        warnings.warn(f"{message}; using the textbook code", stacklevel=2)


def is_plain_network(net: Any) -> bool:
    """Whether `net` is a Network whose methods are ours, so that we know what they compute."""
    return isinstance(net, Network) and not _own_methods(net)


def _own_methods(net: Any) -> list[str]:
    inherited = vars(Network)
    return [
        name
        for name in _METHODS
        if hasattr(net, name)
        and getattr(getattr(net, name), "__func__", None) is not inherited[name]
    ]


def _in_mode(method: Any, train_flg: bool, *arguments: Any) -> Array:
    return method(*arguments, train_flg=train_flg) if takes_mode(method) else method(*arguments)


@functools.cache
def _cpu_kernels() -> Any:
    """Return the package of CPU stages, or a sentence on why it cannot be had."""
    try:
        importlib.import_module("threadpoolctl")
        if importlib.import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
    except ImportError as error:
        return (
            f"Numba and threadpoolctl are needed for speed ({error}); "
            'in the dlscratch folder run: pip install ".[fast]"'
        )
    return importlib.import_module("dlscratch.fast.cpu")


@functools.cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)
