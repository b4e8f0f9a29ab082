"""A whole training step as one CUDA graph.

What makes it fast: a small network's kernels take less time than Python needs to launch them, and
a graph launches them all at once. It freezes their arguments, so whatever changes between steps
lives on the device, where the last kernel moves it on. The host only checks that it agrees.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlscratch.backend import Array
from dlscratch.fast.cuda.chain import Chain
from dlscratch.fast.cuda.device import buffer, cupy
from dlscratch.fast.cuda.losses import add_loss
from dlscratch.fast.cuda.program import Program
from dlscratch.fast.cuda.stage import GradientBuffers
from dlscratch.fast.cuda.update import RING, Update
from dlscratch.network import Network


class CaptureError(RuntimeError):
    """No graph could be made. Nothing has run, and nothing has changed."""


class Replay:
    """Trains on the samples order[position : position + batch_size] of `all_x` and `all_t`.

    A graph keeps no array alive, so this object's program holds every one that it uses.
    """

    def __init__(
        self,
        net: Network,
        optimizer: Any,
        gradients: GradientBuffers,
        all_x: Array,
        all_t: Array,
        batch_size: int,
    ) -> None:
        self.all_x, self.all_t, self._optimizer = all_x, all_t, optimizer
        self.order = cupy().arange(len(all_x), dtype=np.int64)
        self.sources: tuple[Any, Any] = None, None  # what all_t and order were last filled from
        self._position = 0
        self._graph: Any = None
        self._program = program = Program()

        x, t = buffer(batch_size, *all_x.shape[1:]), buffer(batch_size, all_t.shape[1])
        position = program.counter(lambda: self._position, batch_size * (len(all_x) > batch_size))
        sources = all_x, all_t, self.order, position
        program.launch(
            "step.gather_batch", batch_size, x, t, *sources, x.size // batch_size, t.shape[1]
        )

        chain = Chain(list(net.layers.values()), gradients)
        losses, dscores = add_loss(program, net.last_layer, chain.forward(program, x, True), t)
        chain.backward(program, dscores, need_dx=False)
        grads = {
            name: gradients.of(s.layer, s.attribute) for name, s in net._inventory.params.items()
        }
        self._update = update = Update(
            optimizer, net.params, grads, frozenset(net._decayed()), program=program
        )

        self._history = buffer(RING)
        strides = cupy().asarray(np.array(program.strides, np.int64))
        program.launch(
            "step.finish_step", 1, self._history, RING, update.steps_taken, losses, len(losses),
            update.penalties, len(update.penalties), program.counters.device, strides, len(strides),
        )  # fmt: skip

    @property
    def is_graph(self) -> bool:
        return self._graph is not None

    def run(
        self, position: int, decay: float, coming_rates: Callable[[int], Sequence[float]] | None
    ) -> Array:
        """Return the loss, as a view that lasts for RING steps."""
        program, slot = self._program, self._optimizer.iter % RING
        self._position = position
        self._update.decay, self._update.coming_rates = decay, coming_rates
        if program.prepare():
            self._graph = None
        if self._graph is None and not program.uses_cublas:
            self._graph = self._captured()

        known, count = program.counters.host, len(program.strides)
        moved_on = list(map(operator.add, known, program.strides))
        known[:count] = [-1] * count  # so that after a Ctrl-C in between, they are sent again
        if self._graph is None:
            program.issue()
        else:
            self._graph.launch()
        known[:count] = moved_on
        program.conclude()
        return self._history[slot]

    def _captured(self) -> Any:
        try:
            # The default stream cannot be captured. Nothing runs on this one, so nothing must wait.
            with cupy().cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                try:
                    self._program.issue()
                finally:
                    graph = stream.end_capture()
        except RuntimeError as error:
            raise CaptureError(f"the step cannot be captured as a graph ({error})") from error
        return graph
