import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import binom

import jaxdrift as jd
from jaxdrift.training import PotentialLoss
from tests import oracles

call = jax.jit(lambda loss, *arguments: loss(*arguments))


def examples(classes, count=40):
    random = np.random.default_rng(classes)
    return random.normal(size=(count, classes)), random.integers(classes, size=count), random.uniform(0, 0.95, count)


def label_first(logits, labels):
    return np.stack([np.roll(row, -label) for row, label in zip(logits, labels, strict=True)])


def test_two_classes_meet_the_closed_form_at_any_margin():
    logits, labels, t = examples(2)
    logits[:3] *= 30
    loss = PotentialLoss(jd.Game(loss=jd.losses.Interval(1), delta=1), scale=2, margin=0.3, last_time=0.9)
    s = 2 * np.subtract(*label_first(logits, labels).T) - 0.3
    np.testing.assert_allclose(call(loss, logits, labels, t), oracles.interval(1, 1, s, 1 - 0.9 * t), atol=1e-12)
    np.testing.assert_allclose(loss(logits[:, 1] - logits[:, 0], labels, 0.5), loss(logits, labels, 0.5), atol=1e-13)


def test_a_discrete_game_is_met_on_its_lattice():
    loss, s = PotentialLoss(jd.DiscreteGame(loss=jd.losses.ZeroOne(), delta=0.2, rounds=9)), np.array([-2.0, 0, 4])
    np.testing.assert_allclose(call(loss, s, np.ones(3, int), 0), binom.cdf((9 - s) // 2, 9, 0.6), atol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("classes", [2, 3, 30])
def test_many_classes_meet_the_solution(classes):
    game, (logits, labels, _) = jd.games.multiclass(classes, delta=0.3), examples(classes)
    logits /= classes
    expected = jd.solve(game, times=[0.5]).potential(label_first(logits, labels), 0.5)
    np.testing.assert_allclose(call(PotentialLoss(game), logits, labels, 0.5), expected, atol=1e-9)


def test_far_from_the_start_it_is_still_the_potential():
    loss, s = PotentialLoss(jd.Game(loss=jd.losses.Exponential(-1.0), delta=2)), np.array([-30, -9, 10.0])
    np.testing.assert_allclose(call(loss, s, np.ones(3, int), 0), np.exp(-s + 0.5 - 2), rtol=1e-9)


def test_at_the_deadline_it_is_the_loss_in_float32():
    with jax.enable_x64(False):
        loss = PotentialLoss(jd.Game(loss=jd.losses.ZeroOne(), delta=1))
        values, slopes = jax.vmap(jax.value_and_grad(lambda s: loss(s, 1, 1.0)))(jnp.array([-0.03, 0.01]))
    np.testing.assert_array_equal([values, slopes], [[1, 0], [0, 0]])


@pytest.mark.exhaustive
def test_a_loss_of_ones_own_is_the_potential_at_any_margin_and_time():
    loss = PotentialLoss(jd.Game(loss=lambda s: jnp.where(abs(s) > 1, 1.0, 0.0), delta=1), last_time=0.95)
    s, t = np.meshgrid(np.r_[-50, np.linspace(-4, 4, 101), 1e4], np.linspace(0, 1, 11))
    expected = oracles.interval(1, 1, s, 1 - 0.95 * t)
    np.testing.assert_allclose(call(loss, s[..., None], np.ones(s.shape, int), t), expected, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(
    ("game", "cause"),
    [
        (jd.games.multiclass(3, delta=0.1, norm=2), "at any logits"),
        (jd.Game(loss=lambda s: s**2, delta=1), "at any logits"),
        (jd.Game(loss=lambda s: jnp.where(abs(s) > 1, 1.0, 0.0), delta=1), "lower last_time"),
    ],
)
def test_a_game_that_it_cannot_follow_everywhere_is_refused(game, cause):
    with pytest.raises(ValueError, match=cause):
        PotentialLoss(game)


@pytest.mark.parametrize("label", [-100, -1])
def test_a_masked_label_adds_nothing_to_the_gradient(label):
    logits, labels, _ = examples(3)
    padded = np.r_[labels[:30], np.full(10, label)]

    @jax.jit
    @jax.grad
    def slopes(logits, labels):
        return PotentialLoss()(logits, labels, 0.01).sum(where=np.arange(40) < 30)

    np.testing.assert_array_equal(slopes(logits, padded), slopes(logits, labels))
    assert not PotentialLoss()(logits, np.full(40, -100), 0.5).any()


@pytest.mark.parametrize(("share", "flipped", "recall"), [(0.1, 0.1, 0.9), (0.02, 0, 0.6), (0.02, 0.1, 0.6)])
def test_the_default_learns_a_rare_class(share, flipped, recall):
    random = np.random.default_rng(0)
    X = random.normal(size=(9000, 5))
    truth = X[:, 0] > np.quantile(X[:, 0], 1 - share)
    labels = jnp.asarray(truth ^ (random.random(9000) < flipped), int)
    # optax mixes its count of steps with floats.
    with jax.numpy_dtype_promotion("standard"):
        logits = np.asarray(fitted_logits(X, labels))[4000:]
    assert np.mean(logits[truth[4000:]].argmax(1)) > recall
    assert np.mean(logits.argmax(1) != truth[4000:]) < share / 2


@jax.jit
def fitted_logits(X, labels, steps=2000):
    def network(weights, X):
        return jax.nn.relu(X @ weights[0] + weights[1][None]) @ weights[2]

    def step(done, state):
        rows = jax.random.randint(jax.random.key(done), 128, 0, 4000)
        slope = jax.grad(lambda w: PotentialLoss()(network(w, X[rows]), labels[rows], done / steps).mean())(state[0])
        change, moments = adam.update(slope, state[1])
        return optax.apply_updates(state[0], change), moments

    adam = optax.adam(optax.cosine_decay_schedule(0.01, steps))
    weights = jax.random.normal(jax.random.key(0), (5, 64)) / 5**0.5, jnp.zeros(64), jnp.zeros((64, 2))
    return network(jax.lax.fori_loop(0, steps, step, (weights, adam.init(weights)))[0], X)


@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("game", [None, jd.Game(loss=jd.losses.Hinge(), delta=0.5)])
def test_it_is_finite_at_any_logits_and_keeps_their_type(kind, game):
    logits = jnp.array([[[0, 0], [3e38, -3e38], [-np.inf, 1]], [[1e4, 0], [0, 1e-30], [np.inf, np.inf]]], kind)
    both = jax.jit(
        jax.vmap(jax.value_and_grad(lambda z, t, loss: loss(z, jnp.ones((2, 3), int), t).sum()), (None, 0, None))
    )
    for result in both(logits, jnp.array([0, 0.5, 1]), PotentialLoss(game)):
        assert result.dtype == kind
        assert jnp.isfinite(result).all()


@pytest.mark.parametrize("classes", [2, 5])
def test_gradients_reach_the_logits_and_the_game(classes):
    logits, labels, t = examples(classes)

    @jax.jit
    def total(x):
        line = jd.Game(loss=jd.losses.ZeroOne(), delta=x[0])
        game = line if classes == 2 else jd.games.multiclass(classes, delta=x[0])
        return PotentialLoss(game, margin=x[1])(logits * x[2], labels, t).sum()

    x = np.array([0.4, 0.2, 0.7])
    differences = [(total(x + step) - total(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(total))(x), differences, rtol=1e-4)


def test_the_default_is_a_plain_pytree_that_ignores_shifts_and_the_order_of_classes():
    loss, (logits, labels, t) = PotentialLoss(), examples(4)
    assert all(map(eqx.is_inexact_array, jax.tree.leaves(loss)))
    logits /= 10
    np.testing.assert_allclose(
        call(loss, logits[:, ::-1] + 5, 3 - labels, t), call(loss, logits, labels, t), atol=1e-12
    )


def test_the_default_gives_up_on_wrong_labels_that_mislead_cross_entropy():
    random = np.random.default_rng(0)
    X = random.normal(size=(600, 2))
    truth = X[:, 0] > 0
    labels = np.where((X[:, 0] > 1) & (X[:, 1] > 0.3), 0, truth)

    def error(loss):
        def step(done, w):
            return w - 0.5 * jax.grad(lambda w: loss(X @ w, labels, done / 300).mean())(w)

        return np.mean((X @ np.array(jax.lax.fori_loop(0, 300, step, jnp.zeros((2, 2))))).argmax(1) != truth)

    assert error(PotentialLoss()) < error(lambda z, y, t: optax.softmax_cross_entropy_with_integer_labels(z, y)) / 2


def test_bad_input_is_named_or_nan():
    loss, logits = PotentialLoss(jd.games.multiclass(3, delta=0.1)), np.zeros((2, 3))
    for cause, arguments in {
        "from 0 to 2": (logits, np.array([0, 3]), 0),
        "whole numbers": (logits, np.array([0.0, 1]), 0),
        "share of the training": (logits, np.array([0, 1]), 20),
        "has 3 classes": (np.zeros((2, 4)), np.array([0, 1]), 0),
        "need labels of shape": (logits, np.zeros(3, int), 0),
    }.items():
        with pytest.raises(ValueError, match=cause):
            loss(*arguments)
    np.testing.assert_array_equal(np.isnan(call(loss, logits, np.array([0, -1]), 0)), [False, True])
    for name, bad in (("last_time", 1.3), ("scale", -1.0)):
        traced = jax.jit(lambda x, name=name: PotentialLoss(**{name: x})(logits, np.array([0, 1]), 0.9))
        assert jnp.isnan(traced(bad)).all()
    for game in (None, jd.games.multiclass(3, delta=0.1)):
        with pytest.raises(ValueError, match="solver"):
            PotentialLoss(game, solver=jd.solvers.Sampled())
    with pytest.raises(ValueError, match="one dimension, or games.multiclass"):
        PotentialLoss(jd.games.experts(3))
