"""The tuned kernels in float32 against the textbook code in float64."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlscratch import Network, accelerate, models, optimizers
from dlscratch import layers as L
from dlscratch.layers._protocol import run_forward
from tests.helpers import assert_close
from tests.readers_code import Scale
from tests.strategies import (
    KINDS,
    LOSSES,
    converted,
    layer_cases,
    network_cases,
    rngs,
    targets,
    weights,
)

cpu = pytest.importorskip("dlscratch.fast.cpu")
OPTIMIZERS = [name for name in optimizers.__all__ if name[0].isupper()]
threads = st.integers(1, 5)  # workers in the program, whatever the number of cores


@pytest.fixture(autouse=True)
def split_even_tiny_work(monkeypatch):
    monkeypatch.setattr(cpu.program, "_WORK_WORTH_A_CORE", 1)


def assert_segment_matches(layers, x, rng, train, threads, need_dx=True):
    x = x.astype(np.float32)
    tuned = Network([converted(layer, "cpu", np.float32) for layer in layers])
    textbook = copy.deepcopy(tuned).astype(np.float64)
    arguments = list(tuned.layers.values()), x.shape, train, need_dx, cpu.GradientBuffers(), threads
    segment = cpu.Segment(*arguments)
    for x in (x[::-1], x):  # twice, since nothing may be left over from the last run  # noqa: B020
        out = textbook.predict(x, train)
        assert_close(segment.forward(x), out, 2e-5)
        if not train:
            continue
        dx = dout = rng.standard_normal(out.shape, np.float32)
        for layer in reversed(textbook.layers.values()):
            dx = layer.backward(dx)
        tuned_dx = segment.backward(dout)
        if need_dx:
            assert_close(tuned_dx, dx, 1e-4)
        for name, gradient in textbook._inventory.gradients().items():
            assert_close(tuned._inventory.gradients()[name], gradient, 1e-4)
    for name, array in textbook.state.items():
        assert_close(tuned.state[name], array)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), train=st.booleans(), threads=threads, relu=st.booleans())
def test_each_layer(kind, data, train, threads, relu):
    layer, x, rng = data.draw(layer_cases(kind))
    assert_segment_matches([layer, *[L.Relu()] * relu], x, rng, train, threads)


@given(layer_cases("Convolution"), st.booleans(), st.integers(1, 3), st.integers(1, 3), threads)
def test_convolution_fused_with_pooling(case, relu, window, stride, threads):
    conv, x, rng = case
    H, W = copy.copy(conv).forward(x).shape[2:]
    layers = [conv, *[L.Relu()] * relu, L.Pooling(min(window, H), min(2, W), stride)]
    assert len(list(cpu.fused_runs(layers))) == 1
    assert_segment_matches(layers, x, rng, True, threads)


@given(rngs, st.tuples(*[st.integers(5, 13)] * 2), st.integers(0, 2), st.integers(0, 2), threads)
def test_winograd(rng, size, pad, followers, threads):
    C, FN = rng.choice([12, 16, 19, 40]), rng.choice([3, 16, 35])
    x = rng.normal(size=(600 // (size[0] + 2 * pad - 2) // (size[1] + 2 * pad - 2) + 9, C, *size))
    layers = [L.Convolution(weights(rng, FN, C, 3, 3), rng.normal(size=FN), pad=pad)]
    layers += [L.Relu(), L.Pooling(2, 2)][:followers]
    assert_segment_matches(layers, x, rng, True, threads)


@given(rngs, st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.booleans(), threads)
def test_weight_gradient_from_the_winners_only(rng, C, pad, stride, relu, threads):
    FN, FH, FW = rng.choice([1, 5, 16, 33]), rng.integers(5, 8), rng.integers(5, 8)
    conv = L.Convolution(weights(rng, FN, C, FH, FW), rng.normal(size=FN), stride, pad)
    layers = [conv, *[L.Relu()] * relu, L.Pooling(*rng.integers(2, 4, 3).tolist())]
    x = rng.normal(size=(5, C, *rng.integers(12, 18, 2)))
    assert_segment_matches(layers, x, rng, True, threads, need_dx=False)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sizes", [(700, 50, 40), (9, 1500, 37), (5, 400, 900), (1, 700, 1)])
def test_products_larger_than_a_block(sizes, threads):
    rng, (batch, inputs, outputs) = np.random.default_rng(0), sizes
    layers = [L.Affine(weights(rng, inputs, outputs), rng.normal(size=outputs)), L.Relu()]
    assert_segment_matches(layers, rng.normal(size=(batch, inputs)), rng, True, threads)


@pytest.mark.parametrize("kind", ["Sigmoid", "Tanh", "Elu", "Gelu"])
def test_activations_keep_their_relative_accuracy(kind):
    x = np.float32([np.logspace(-20, 1, 200), -np.logspace(-20, 0.5, 200), [-1e4, 1e4] * 100])
    expected = run_forward(getattr(L, kind)(), x.astype(np.float64), False)
    out = accelerate(Network([getattr(L, kind)()]), "always").predict(x)
    np.testing.assert_allclose(out, expected, rtol=2e-6)


@pytest.mark.parametrize("name", [*LOSSES, "smoothed", "soft"])
@given(rng=rngs, batch=st.integers(1, 9), classes=st.integers(2, 70), threads=threads)
def test_losses(name, rng, batch, classes, threads):
    layer = getattr(L, name)() if name in LOSSES else L.SoftmaxWithLoss(0.2 * (name == "smoothed"))
    x = rng.choice([1, 100]) * rng.standard_normal((batch, classes), np.float32).astype(np.float64)
    t = (
        rng.dirichlet(np.ones(classes), batch)
        if name == "soft"
        else targets(rng, type(layer).__name__, x.shape)
    )
    tuned = cpu.Loss(layer, x.shape, threads)
    assert_close(tuned.forward(x, t), layer.forward(x, t))
    assert_close(tuned.backward(), layer.backward())


def assert_same_training(net, x, t, name):
    x = x.astype(np.float32)
    tuned_net = copy.deepcopy(net).astype(np.float32)
    tuned, textbook = accelerate(tuned_net, "always"), accelerate(net, "never")
    ours, theirs = (getattr(optimizers, name)(0.01) for _ in range(2))
    for batch in (slice(None), slice(1, None), slice(None)):
        net.params.update(tuned_net.params)  # so that rounding does not build up over the steps
        # How far float32 itself strays from float64 here, as when normalising a near constant.
        coarse = copy.deepcopy(net).astype(np.float32).gradient(x[batch], t[batch])
        grads, expected = tuned.gradient(x[batch], t[batch]), textbook.gradient(x[batch], t[batch])
        stray = max(np.abs(coarse[key] - expected[key]).max() for key in expected)
        for key, gradient in expected.items():
            assert_close(grads[key], gradient, 1e-4, floor=max(1, 1e5 * stray))

        before = {key: p.copy() for key, p in net.params.items()}
        loss = tuned.step(x[batch], t[batch], ours)
        assert_close(loss, net.loss(x[batch], t[batch], train_flg=True), 1e-4)
        # Adaptive rules blow rounding noise up to full steps, so both get the same gradients.
        theirs.update(before, net._with_decay(tuned_net._inventory.gradients()))
        for key, p in before.items():
            assert_close(tuned_net.params[key], p, 1e-4)


@given(network_cases(), st.sampled_from(OPTIMIZERS))
def test_random_networks(case, optimizer):
    assert_same_training(*case, optimizer)


@given(network_cases(middle=Scale), st.sampled_from(OPTIMIZERS))
def test_random_networks_with_a_readers_layer(case, optimizer):
    assert_same_training(*case, optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_whole_runs_stay_together(name):
    net = models.MultiLayerNet(7, [19], 3, "tanh", weight_decay_lambda=0.01, use_dropout=True)
    twin = copy.deepcopy(net).astype(np.float64)
    x, t = np.random.randn(20, 7).astype(np.float32), np.arange(20) % 3
    for plan in (accelerate(net, "always"), accelerate(twin, "never")):
        optimizer = getattr(optimizers, name)()
        for step in range(10):
            optimizer.lr = 0.02 / (1 + step)
            plan.step(x, t, optimizer, max_grad_norm=0.1 if step == 5 else None)
    for key, p in twin.params.items():
        assert_close(net.params[key], p)


@pytest.mark.parametrize("model", [models.SimpleConvNet, models.DeepConvNet])
def test_blank_backgrounds_fall_on_the_same_side_of_the_kink(mnist, model):
    net, x, t = model(), mnist[0][:12], mnist[1][:12]
    expected = copy.deepcopy(net).astype(np.float64).gradient(x, t)
    for name, gradient in accelerate(net, "always").gradient(x, t).items():
        assert_close(gradient, expected[name], 1e-4, floor=0)


@given(network_cases(), rngs, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_what_is_not_finite_is_never_hidden(case, rng, poison):
    net, x, t = case
    net, x = net.astype(np.float32), x.astype(np.float32)
    victims = [x, *net.params.values()]
    victim = victims[rng.integers(len(victims))]
    victim.flat[rng.integers(victim.size)] = poison
    results = []
    for kernels in ("never", "always"):
        plan = accelerate(copy.deepcopy(net), kernels)
        with np.errstate(all="ignore"):
            results.append(
                {"scores": plan.predict(x), "loss": plan.loss(x, t), **plan.gradient(x, t)}
            )
    for name, textbook in results[0].items():
        assert np.isfinite(textbook).all() or not np.isfinite(results[1][name]).all(), name
