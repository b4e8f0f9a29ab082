"""A dlscratch network in PyTorch on a GPU: eager, or with the whole step in a CUDA graph."""

from typing import Any

import torch

from benchmarks import peer_torch
from benchmarks.contenders import PEER_ADAM_EPS
from benchmarks.workloads import Workload
from dlscratch import Network
from dlscratch.backend import Array

_STEPS_BEFORE_CAPTURE = 3


class Implementation(peer_torch.Implementation):
    def __init__(
        self,
        net: Network,
        workload: Workload,
        device: str,
        cudnn: bool = True,
        graphed: bool = False,
    ) -> None:
        super().__init__(net, workload)
        torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark = cudnn, True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        parameters = self.module.cuda().parameters()
        is_adam = workload.optimizer == "Adam"
        settings = {"eps": PEER_ADAM_EPS, "capturable": graphed} if is_adam else {}
        self.optimizer = getattr(torch.optim, workload.optimizer)(
            parameters, fused=True, **settings
        )
        self.graphed, self.steps = graphed, 0

    def prepare(self, x: Array, t: Array) -> tuple[Any, Any]:
        return torch.from_numpy(x).cuda(), torch.from_numpy(t).cuda()

    def step(self, x: Any, t: Any, lr: float) -> Any:
        if not self.graphed:
            return super().step(x, t, lr)
        self.steps += 1
        if self.steps <= _STEPS_BEFORE_CAPTURE:  # PyTorch wants its warm-up on a side stream
            self.wait()
            with torch.cuda.stream(torch.cuda.Stream()):
                loss = super().step(x, t, lr)
            self.wait()
            return loss
        if self.steps == _STEPS_BEFORE_CAPTURE + 1:
            self.x, self.t, self.graph = x.clone(), t.clone(), torch.cuda.CUDAGraph()
            self.optimizer.zero_grad()
            with torch.cuda.graph(self.graph):
                self.loss = super().step(self.x, self.t, lr)
        self.x.copy_(x)
        self.t.copy_(t)
        self.graph.replay()
        return self.loss

    def wait(self) -> None:
        torch.cuda.synchronize()
