import lightgbm
import numpy as np
import pytest
import xgboost
from scipy.stats import norm
from sklearn.datasets import make_blobs, make_friedman1

import jaxdrift as jd
from jaxdrift.boosting import objective

MAJORITY = jd.Game(loss=jd.losses.ZeroOne(), delta=1)


def with_lightgbm(X, y, function, outputs):
    settings = {"objective": function, "num_class": outputs, "num_leaves": 8, "verbose": -1, "num_threads": 1}
    return lightgbm.train(settings, lightgbm.Dataset(X, y), 100).predict


def with_xgboost(X, y, function, outputs):
    settings = {"max_depth": 3, "eta": 0.1, "base_score": 0, "nthread": 1} | {"num_class": outputs * (outputs > 1)}
    model = xgboost.train(settings, xgboost.DMatrix(X, y), 100, obj=function)
    return lambda X: model.predict(xgboost.DMatrix(X), output_margin=True)


@pytest.mark.parametrize("train", [with_lightgbm, with_xgboost])
@pytest.mark.parametrize(("classes", "game"), [(2, MAJORITY), (3, MAJORITY), (2, MAJORITY.discretize(101))])
def test_classes_are_learnt_through_flipped_labels(train, classes, game):
    X, y = make_blobs(1600, centers=5 * np.eye(classes, 3), random_state=0)
    noisy = np.where(np.arange(1600) % 10, y, (y + 1) % classes)
    scores = train(X[:800], noisy[:800], objective(game), classes if classes > 2 else 1)(X[800:])
    assert np.mean((scores.argmax(1) if classes > 2 else scores > 0) == y[800:]) > 0.95


@pytest.mark.exhaustive
@pytest.mark.parametrize("train", [with_lightgbm, with_xgboost])
def test_real_targets_are_learnt_through_outliers(train):
    X, y = make_friedman1(1600, 5, random_state=0)
    y -= np.median(y)
    game = jd.Game(loss=jd.losses.ClippedSquare(1), delta=0.5)
    predicted = train(X[:800], y[:800] + 60 * (np.arange(800) % 10 == 0), objective(game), 1)(X[800:])
    assert np.sqrt(np.mean((predicted - y[800:]) ** 2)) < 0.35 * y.std()


def test_the_scikit_learn_classes_take_it():
    X, y = make_blobs(300, centers=2, random_state=1)
    model = lightgbm.LGBMClassifier(objective=objective(MAJORITY), verbose=-1, n_jobs=1).fit(X, y)
    assert np.array_equal(model.predict(X, raw_score=True) > 0, y)
    assert xgboost.XGBClassifier(objective=objective(MAJORITY), n_jobs=1).fit(X, y).score(X, y) == 1


def test_the_gradients_are_the_games_weights():
    scores, labels = np.linspace(-2, 2, 9), np.arange(9) % 2
    gradients, _ = objective(MAJORITY, clock=0)(labels, scores)
    signs = 2 * labels - 1
    expected = -signs * norm.pdf(signs * scores + 1)
    assert gradients / abs(gradients).sum() == pytest.approx(expected / abs(expected).sum(), rel=1e-3)


def test_what_cannot_be_learnt_is_refused():
    with pytest.raises(ValueError, match="one dimension"):
        objective(jd.Game(loss=jd.losses.Ball(1), delta=1, steps=jd.steps.triangle()))
    with pytest.raises(ValueError, match="labels must be"):
        objective(MAJORITY, task="classification")(np.arange(3), np.zeros(3))
    with pytest.raises(ValueError, match="begin the model at the median"):
        objective(jd.Game(loss=jd.losses.Interval(1), delta=1))(1e6 + np.arange(9), np.zeros(9))
