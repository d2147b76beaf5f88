import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

import jaxdrift as jd
from jaxdrift.boosting import DriftingBoostClassifier
from jaxdrift.boosting._learners import stump_learner
from jaxdrift.boosting._shepherds import Plurality, plurality_potential
from tests import oracles

CANCER = datasets.load_breast_cancer(return_X_y=True)
IRIS = datasets.load_iris(return_X_y=True)
FIXED = {"rounds": 31, "margin": 0, "variance": 0, "subsample": 1}


@pytest.mark.exhaustive
def test_scikit_learns_checks():
    reason = "bins and draws depend on the rows, not only on their weights"
    results = check_estimator(
        DriftingBoostClassifier(rounds=31),
        expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason},
        on_skip=None,
    )
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.exhaustive
def test_the_defaults_survive_label_noise():
    (X, y), random = CANCER, np.random.default_rng(0)
    noisy = y[::2] ^ (random.random(len(y[::2])) < 0.2)
    ours, theirs = (
        1 - model.fit(X[::2], noisy).score(X[1::2], y[1::2])
        for model in (DriftingBoostClassifier(random_state=0), AdaBoostClassifier(n_estimators=100))
    )
    assert ours < min(0.09, 0.85 * theirs)


def test_frames_strings_pipelines_and_stages():
    X, y = pd.DataFrame(IRIS[0], columns=list("abcd")), np.array(["x", "y", "z"])[IRIS[1]]
    pipeline = make_pipeline(StandardScaler(), DriftingBoostClassifier(LogisticRegression(), **FIXED))
    search = GridSearchCV(pipeline, {"driftingboostclassifier__rounds": [3, 5]}, cv=2).fit(X, y)
    assert search.best_score_ > 0.85
    model = DriftingBoostClassifier(**FIXED).fit(X, y)
    stages = list(model.staged_predict(X))
    assert len(stages) == len(model.estimators_) == len(model.edges_)
    np.testing.assert_array_equal(stages[-1], model.predict(X))
    assert model.feature_names_in_.tolist() == list("abcd")


def test_a_seed_fixes_the_result():
    models = (
        DriftingBoostClassifier(DecisionTreeClassifier(max_depth=1, max_features=2), rounds=5, random_state=seed)
        for seed in (0, 0, 1)
    )
    first, again, other = (model.fit(*CANCER).decision_function(CANCER[0]) for model in models)
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


@pytest.mark.exhaustive
def test_examples_of_no_weight_do_not_count():
    X, y = CANCER
    weights = np.arange(len(y)) % 2
    clean, spoiled = (
        DriftingBoostClassifier(**FIXED).fit(X, labels, weights) for labels in (y, np.where(weights, y, 1 - y))
    )
    assert clean.estimators_ == spoiled.estimators_


def test_the_bound_is_that_of_boost_by_majority():
    model = DriftingBoostClassifier(delta=0.8, **FIXED).fit(*CANCER)
    assert model.constraint_held_.all()
    assert model.bound_ == pytest.approx(oracles.line_recursion(lambda s: 1.0 * (s <= 0), 0.8, 31))
    assert model.training_loss_ == pytest.approx(1 - model.score(*CANCER))
    assert model.training_loss_ <= model.bound_


def test_the_bound_is_not_claimed_without_the_constraint_or_the_exact_potential():
    demanding = DriftingBoostClassifier(delta=5, **FIXED | {"margin": 4, "variance": 1}).fit(*CANCER)
    assert not demanding.constraint_held_.all()
    assert demanding.bound_ is None
    continuous = DriftingBoostClassifier(DecisionTreeClassifier(max_depth=3), delta=0.1, **FIXED).fit(*IRIS)
    assert continuous.constraint_held_.all()
    assert continuous.bound_ is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("data", [CANCER, IRIS], ids=["two classes", "three classes"])
def test_any_loss_has_its_bound(data):
    loss = jd.losses.ConvexMajorant(jd.losses.ZeroOne(), np.linspace(-2, 2, 9))
    model = DriftingBoostClassifier(loss=loss, delta=0.3, rounds=31, subsample=1).fit(*data)
    assert model.training_loss_ <= model.bound_
    assert model.score(*data) > 0.93


def test_it_stops_cleanly():
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    separable = DriftingBoostClassifier(**FIXED).fit(X, [0, 0, 1, 1])
    assert (separable.stop_reason_, len(separable.estimators_)) == ("weights vanished", 16)
    hopeless = DriftingBoostClassifier(**FIXED).fit(X, ["a", "b", "b", "a"])
    assert (hopeless.stop_reason_, hopeless.bound_) == ("no edge", None)
    assert hopeless.predict(X).tolist() == ["a"] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": KNeighborsClassifier()}, "sample_weight"),
        ({"rounds": 0}, "rounds"),
        ({"delta": 5, "rounds": 9}, "at least 25 rounds"),
        ({"subsample": 2}, "at most 1"),
        ({"loss": jd.losses.Hinge(), "margin": 1}, "default loss"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        DriftingBoostClassifier(**settings).fit(*CANCER)


def test_the_stump_is_the_best_of_all():
    random = np.random.default_rng(0)
    X, gains = random.integers(0, 9, (60, 3)) / 10, random.normal(size=(60, 4))
    best = max(gains[side].sum(0).max() + gains[~side].sum(0).max() for cut in X.ravel() for side in (cut >= X).T)
    assert gains[np.arange(60), stump_learner(X, gains.argmax(1))(gains, random).predict(X)].sum() == pytest.approx(
        best
    )


@pytest.mark.exhaustive
def test_the_plurality_potential_matches_a_grid_solver():
    directions = np.asarray(jd.steps.regular(2))
    game = jd.Game(
        loss=jd.losses.Plurality(directions), delta=0.8, steps=directions, norm=jd.norms.Polytope(directions)
    )
    points = np.random.default_rng(0).uniform(-0.7, 0.7, (9, 2))
    leads = points @ (directions[0] - directions[1:]).T * 2 / 3
    solution = jd.solve(game, jd.solvers.HighOrder(129), times=[0.5], region=1)
    for time in (0, 0.5):
        expected = plurality_potential(leads + 0.8 * (1 - time), 1 - time)
        np.testing.assert_allclose(solution.potential(points, time), expected, atol=3e-4)


def test_plurality_weights_are_minus_the_slope():
    margins = np.array([[3, -2, 10, 0]])
    leads = margins / 10 + 1.5 * 0.495 - 0.2
    slopes = [
        oracles.central_difference(lambda t, e=e: plurality_potential(leads + t * e, 0.795), 0) for e in np.eye(4)
    ]
    np.testing.assert_allclose(
        Plurality(1.5, 100, 0.2, 0.3, classes=5).weights(margins, 50), -np.transpose(slopes), rtol=1e-6
    )


@pytest.mark.parametrize(
    "column", [np.repeat(np.arange(1000.0), [2] + [4] * 999), np.float32([20250102, 20250104]).repeat(50)]
)
def test_a_class_with_one_value_to_itself_is_found(column):
    y = column == column.min()
    assert (
        DriftingBoostClassifier(rounds=21, subsample=1, margin=0, variance=0, delta=3)
        .fit(column[:, None], y)
        .score(column[:, None], y)
        == 1
    )


def test_rows_of_no_weight_are_as_good_as_absent():
    X = np.random.default_rng(0).normal(size=(3000, 1)) + 1000 * (np.arange(3000) >= 90)[:, None]
    booster = DriftingBoostClassifier(random_state=0)
    weighted = booster.fit(X, X[:, 0] > 0, sample_weight=np.arange(3000) < 90).decision_function(X)
    np.testing.assert_array_equal(weighted, booster.fit(X[:90], X[:90, 0] > 0).decision_function(X))
