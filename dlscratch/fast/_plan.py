"""`accelerate`: deciding, at each call, between the tuned code and the textbook code."""

import functools
import importlib
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from dlscratch.backend import Array, _working_on, device_of
from dlscratch.config import _validated, get_config
from dlscratch.fast._tuned import TunedNetwork
from dlscratch.layers._protocol import takes_mode
from dlscratch.network import Network, _in_batches
from dlscratch.optimizers import clip_gradients

_METHODS = ("predict", "loss", "accuracy", "gradient")
_methods_of = operator.attrgetter(*_METHODS)
_Method = TypeVar("_Method", bound=Callable[..., Any])


class KernelError(RuntimeError):
    """kernels="always" was asked for, but the tuned kernels cannot be used."""


def accelerate(net: Any, kernels: str | None = None) -> "Plan":
    """Return a plan that computes what `net` does, on the same layers and weights, but faster.

    kernels: "auto", "always" or "never"; the configured setting by default
    """
    if isinstance(net, Plan):
        net = net.network
    return Plan(net, _validated(None, None, kernels).get("kernels") or get_config().kernels)


def _naming_the_batch(method: _Method) -> _Method:
    @functools.wraps(method)
    def guarded(self: "Plan", x: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, x, *arguments, **keywords)
        except MemoryError as error:
            device = device_of(next(iter(self.network.params.values()), None))
            raise _out_of_memory(error, len(x), device) from error

    return cast(_Method, guarded)


def _out_of_memory(error: MemoryError, batch_size: int, device: str) -> MemoryError:
    start = f"a batch of {batch_size} does not fit in"
    if str(error).startswith(start):
        return MemoryError(str(error))
    room = "this machine's memory"
    if device != "cpu":
        cupy = sys.modules["cupy"]
        with _working_on(device):
            limit = cupy.get_default_memory_pool().get_limit() or cupy.cuda.Device().mem_info[1]
        room = f"the limit of {limit / 2**20:,.0f} MiB on the {device}"
    return MemoryError(f"{start} {room}; use smaller batches ({error})")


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

    @_naming_the_batch
    def predict(self, x: ArrayLike, train_flg: bool = False) -> Array:
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.predict(x, train_flg)
        return _in_mode(self.network.predict, train_flg, x)

    @_naming_the_batch
    def loss(self, x: ArrayLike, t: ArrayLike, train_flg: bool = False) -> Array:
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.loss(x, t, train_flg)
        return _in_mode(self.network.loss, train_flg, x, t)

    def accuracy(self, x: ArrayLike, t: ArrayLike, batch_size: int = 100) -> float:
        if not is_plain_network(self.network):
            return self.network.accuracy(x, t)
        return self.network._accuracy_of(_in_batches(self.predict, x, batch_size), t)

    @_naming_the_batch
    def gradient(self, x: ArrayLike, t: ArrayLike) -> dict[str, Array]:
        """Return new arrays, which the caller may keep."""
        if tuned := self._tuned_network():
            with tuned.running():
                return tuned.loss_and_gradient(x, t)[1]
        return self.network.gradient(x, t)

    @_naming_the_batch
    def step(
        self, x: ArrayLike, t: ArrayLike, optimizer: Any, max_grad_norm: float | None = None
    ) -> Array:
        """Train on one batch. Return its loss before the update, as a 0-d array on the device."""
        if tuned := self._tuned_network():
            with tuned.running():
                loss = tuned.step(x, t, optimizer, max_grad_norm)
        else:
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
            return f"{tuned.kernels.describe()}\n{tuned.explain()}"
        return f"textbook code: {self._obstacle()}"

    @_naming_the_batch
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

    def _step_within(self, data: tuple[Array, Array, Array], part: slice, *rest: Any) -> Any:
        """See TunedNetwork.step_within. The caller has made the network's device current."""
        try:
            tuned = self._tuned_network()
            return tuned and tuned.step_within(data, part, *rest)
        except MemoryError as error:
            raise _out_of_memory(error, len(data[2][part]), device_of(data[0])) from error

    def _tuned_network(self) -> TunedNetwork | None:
        if self._cached and self._cached.is_current() and is_plain_network(self.network):
            return self._cached
        if obstacle := self._obstacle():
            if self._mode == "always":
                raise KernelError(f'kernels="always" cannot be met: {obstacle}')
            return None
        net = self.network
        if self._cached is None or not self._cached.is_current():
            if net.device == "cpu":
                self._cached = TunedNetwork(net, _cpu_kernels(), self._report)
            else:
                from dlscratch.fast import cuda
                from dlscratch.fast.cuda.network import ReplayingNetwork

                self._cached = ReplayingNetwork(net, cuda, self._report)
                with _working_on(net.device):
                    if reason := cuda.compile_all():
                        self._cached._workshop.give_up(reason)
                        return None
        return self._cached

    def _obstacle(self) -> str | None:
        if self._mode == "never":
            return 'kernels is set to "never"'
        if not is_plain_network(self.network):
            own = ", ".join(_own_methods(self.network))
            return f"{type(self.network).__name__} has its own {own}"
        device, dtype = self.network._place()
        if dtype != np.float32:
            return f"the tuned kernels are for float32, and this network is {dtype}"
        if device != "cpu":
            return self._cached.failure if self._cached and self._cached.device == device else None
        if isinstance(missing := _cpu_kernels(), str):
            if self._mode == "auto":
                _say_once(f"dlscratch: running the textbook code, because {missing}")
            return missing
        return None

    def _report(self, message: str) -> None:
        if self._mode == "always":
            raise KernelError(message)
        warnings.warn(f"{message}; using the textbook code", stacklevel=2)


def is_plain_network(net: Any) -> bool:
    """Whether `net` is a Network whose methods are ours, so that we know what they compute."""
    if not (isinstance(net, Network) and vars(net).keys().isdisjoint(_METHODS)):
        return False
    return _methods_of(type(net)) == _methods_of(Network)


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
