"""What the recorded cases cannot show: random draws, padding, limits and mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.systems.dnw.models.graph import Graph, find_graphs
from jaxtrain.systems.dnw.models.options import GraphOptions
from jaxtrain.systems.dnw.models.solver import solve


def graph(size=40, layered=None, **options):
    return Graph(size, size, GraphOptions.parse(options), layered=layered, rngs=nnx.Rngs(0))


def outline(name, **options):
    return nnx.eval_shape(lambda: jaxtrain.create_model(name, **options))


@pytest.mark.parametrize("kind", ["dnw", "dnw_no_update", "random", "td", "reg_td"])
def test_equal_weights_leave_exactly_the_stated_edges(kind):
    tied = graph(graph=kind, prune_rate=0.75)
    tied.weight[...] = jnp.ones_like(tied.weight)
    assert tied.adjacency().sum() == 400


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_weights_of_any_type_fix_a_mask(dtype):
    tuned = graph(graph="fine_tune", prune_rate=0.75)
    weight = np.arange(1600, dtype=dtype).reshape(40, 40, 1, 1)
    jaxtrain.load_state_dict(tuned, {"weight": weight})
    np.testing.assert_array_equal(tuned.mask[...], weight >= 1200)


def test_a_static_random_graph_leads_forwards():
    def backward(setting):
        edges = graph(graph="random", prune_rate=0.75, layered=(10, 10), setting=setting)
        assert edges.adjacency().sum() == 400
        return sum(edges.adjacency()[: 10 * i, 10 * i : 10 * i + 10].sum() for i in (1, 2, 3))

    assert backward("static") == 0
    assert backward("discrete_time") > 100


@pytest.mark.parametrize(("kind", "rho", "share"), [("td", 0.3, 0.3), ("reg_td", "gamma", 0.75)])
def test_targeted_dropout_draws_anew_among_the_weak_edges(kind, rho, share):
    dropping = graph(graph=kind, prune_rate=0.75, rho=rho)
    strong, draw = np.asarray(dropping.adjacency()), dropping.sampler()
    draws = np.array([draw(0), draw(1), dropping()])
    assert len(np.unique(draws, axis=0)) == 3
    assert (draws[:, strong] > 0).all()
    assert np.mean(draws[:, ~strong] == 0) == pytest.approx(share, abs=0.03)
    assert np.isin(draws[draws != 0], np.abs(dropping.weight[...])).all()  # so not rescaled


def test_the_published_numbers_of_edges():
    graphs = find_graphs(outline("mobilenet_v1_like")).values()
    sizes = [(np.prod(g.weight.shape), g.rate) for g in graphs]
    assert [n - int(rate * n) for n, rate in sizes] == [104, 1245, 4977, 72991, 79627]


def test_the_cost_of_a_tiny_model_and_of_the_baseline():
    adjacency = np.zeros((800, 800), bool)
    adjacency[:40, :10] = True
    stem, head, core = 27 * 16 + 16 * 9 + 16 * 32, 1000, 400 + 9 * 10
    stem_flops = 27 * 16 * 16**2 + (16 * 9 + 16 * 32) * 8**2
    for name, passes in (("dnw_static", 1), ("dnw_discrete_time", 5)):
        cost = outline(name).live_cost({"graph": adjacency})
        assert cost == (stem + core + head, stem_flops + passes * core * 8**2 + head)
    # What it stores, less its biases and the two vectors of each norm.
    baseline = outline("mobilenet_v1_cifar", width_mult=0.25).live_cost({})
    assert baseline.parameters == 215_642 - 10 - 2 * 2736


def test_the_originals_names_of_options():
    model = outline("dnw_static", image_size=16, in_channels=1, output_size=7)
    assert (model.options.img_size, model.options.in_chans, model.fc.out_features) == (16, 1, 7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dnw_static", {"dim": 400}, "must end within 'dim'"),
        ("dnw_static", {"feature_dim": 193}, "must contain the first of"),
        ("dnw_static", {"layers": 6}, "at least 7 entries"),
        ("dnw_discrete_time", {"img_size": 30}, "multiple of 4"),
        ("dnw_discrete_time", {"dim": 32}, "must exceed 'downsample_dim'"),
        ("dnw_continuous_time", {"graph": "learned"}, "'graph' cannot be 'learned'"),
        ("mobilenet_v1_like", {"prune_rate": 1}, "'prune_rate' cannot be 1"),
        ("mobilenet_v1_like", {"widths": ((4, 8), (6, 8))}, "as many inputs"),
        ("mobilenet_v1_cifar", {"width_mult": 0.01}, "leaves no channel"),
    ],
)
def test_mistakes(name, options, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        jaxtrain.create_model(name, **options)


def decay(y, count):
    return -(y**2)


def test_the_solver_solves_an_equation_whose_state_stays_positive():
    start = jnp.array([[0.5], [4.0]])

    def end(start):
        return solve(lambda y, count: -y, start, max_steps=12).state

    values, slopes = jax.jvp(end, (start,), (jnp.ones_like(start),))
    np.testing.assert_allclose(values, start / np.e, rtol=1e-3, atol=1e-3)  # its own tolerance
    np.testing.assert_allclose(slopes, 1 / np.e, rtol=1e-3, atol=1e-3)


def test_padding_has_no_say_in_the_steps():
    start = jnp.array([[0.5], [4.0], [90.0]])
    alone = solve(decay, start[:2], max_steps=12)
    masked = solve(decay, start, max_steps=12, mask=jnp.array([True, True, False]))
    np.testing.assert_allclose(masked.state[:2], alone.state, rtol=1e-6)
    assert solve(decay, start, max_steps=12).step_sizes[0] < alone.step_sizes[0] / 2


def test_a_zero_field_has_a_finite_gradient():
    def end(start):
        return solve(lambda y, count: 0 * y, start, max_steps=12).state.sum()

    np.testing.assert_allclose(jax.grad(end)(jnp.ones((2, 1))), 1, rtol=1e-4)


def test_running_out_of_steps_gives_nan_and_is_told_from_divergence():
    short = solve(decay, jnp.array([[4.0]]), max_steps=2)
    assert short.out_of_steps
    assert np.isnan(short.state).all()
    assert not solve(decay, jnp.array([[np.nan]]), max_steps=2).out_of_steps
