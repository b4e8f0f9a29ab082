"""A dlscratch network, rebuilt in PyTorch."""

from typing import Any

import torch
from torch import nn

from benchmarks.contenders import PEER_ADAM_EPS
from benchmarks.workloads import Workload
from dlscratch import Network, layers
from dlscratch.backend import Array


class Implementation:
    """tuned: channels-last memory, a fused optimizer, in-place ReLU and no denormal floats"""

    def __init__(
        self, net: Network, workload: Workload, tuned: bool = False, compiled: bool = False
    ) -> None:
        torch.manual_seed(0)
        torch.set_flush_denormal(tuned)
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.module = nn.Sequential(*_modules(net, inplace=tuned)).to(memory_format=self.layout)
        self.forward = torch.compile(self.module, dynamic=False) if compiled else self.module
        self.inference = self.forward if workload.kind == "inference" else self.module
        settings = {"eps": PEER_ADAM_EPS} if workload.optimizer == "Adam" else {}
        optimizer = getattr(torch.optim, workload.optimizer)
        self.optimizer = optimizer(self.module.parameters(), fused=tuned or None, **settings)

    def prepare(self, x: Array, t: Array) -> tuple[Any, Any]:
        images = torch.from_numpy(x)
        if images.ndim == 4:
            images = images.to(memory_format=self.layout, copy=True)
        return images, torch.from_numpy(t)

    def step(self, x: Any, t: Any, lr: float) -> Any:
        if not self.module.training:
            self.module.train()
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.forward(x), t)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def wait(self) -> None:
        pass

    def predict(self, x: Any) -> Array:
        if self.module.training:
            self.module.eval()
        with torch.inference_mode():
            return self.inference(x).cpu().numpy()


def _modules(net: Network, inplace: bool) -> list[Any]:
    modules: list[Any] = []
    is_image = False
    for layer in net.layers.values():
        match layer:
            case layers.Convolution():
                FN, C, *size = layer.W.shape
                conv = nn.Conv2d(C, FN, size, layer.stride, layer.pad)
                modules.append(_with(conv, layer.W, layer.b))
                is_image = True
            case layers.Affine():
                modules += [nn.Flatten()] * is_image
                modules.append(_with(nn.Linear(*layer.W.shape), layer.W.T, layer.b))
                is_image = False
            case layers.BatchNormalization():
                norm = (nn.BatchNorm2d if is_image else nn.BatchNorm1d)(layer.gamma.size, layer.eps)
                modules.append(_with(norm, layer.gamma, layer.beta))
            case layers.Pooling():
                modules.append(nn.MaxPool2d((layer.pool_h, layer.pool_w), layer.stride, layer.pad))
            case layers.Dropout():
                modules.append(nn.Dropout(layer.dropout_ratio))
            case layers.Relu():
                modules.append(nn.ReLU(inplace))
            case _:
                raise NotImplementedError(type(layer).__name__)
    return modules


def _with(module: Any, weight: Array, bias: Array) -> Any:
    module.weight.data.copy_(torch.from_numpy(weight))
    module.bias.data.copy_(torch.from_numpy(bias))
    return module
