import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.utils.estimator_checks import check_estimator

import jaxdrift as jd
from jaxdrift.boosting import AdaptiveDriftClassifier, AdaptiveDriftRegressor, _training

SMALL_TREES = {"num_leaves": 8, "max_bin": 31}


def classifier(**settings):
    return AdaptiveDriftClassifier(**{"random_state": 0, "max_rounds": 150, "tree_params": SMALL_TREES} | settings)


def regressor(**settings):
    return AdaptiveDriftRegressor(**{"random_state": 0, "max_rounds": 300, "tree_params": SMALL_TREES} | settings)


def flipped_blobs(classes, share, count=900):
    X, y = make_blobs(2 * count, centers=5 * np.eye(classes, 4), random_state=0)
    random = np.random.default_rng(1)
    hit = random.random(count) < share
    labels = np.where(hit, (y[:count] + random.integers(1, classes, count)) % classes, y[:count])
    return X[:count], labels, hit, X[count:], y[count:]


def with_outliers(share, count=900):
    X, y = make_friedman1(2 * count, 6, noise=0.5, random_state=0)
    random = np.random.default_rng(1)
    hit = random.random(count) < share
    return X[:count], y[:count] + hit * random.uniform(25, 60, count), hit, X[count:], y[count:]


def assert_finds(model, hit):
    found = hit[model.given_up_].sum()
    assert found > 0.9 * len(model.given_up_)
    assert found > 0.9 * hit.sum()
    assert model.noise_ == pytest.approx(hit.mean(), abs=0.03)


@pytest.mark.parametrize("classes", [2, 3])
def test_flipped_labels_are_found_and_do_no_harm(classes):
    X, y, hit, test_X, test_y = flipped_blobs(classes, 0.2)
    model = classifier().fit(X, y)
    assert model.score(test_X, test_y) > 0.98
    assert_finds(model, hit)


def test_probabilities_are_near_the_true_ones_on_clean_data():
    random = np.random.default_rng(0)
    X = random.normal(size=(6000, 3))
    chances = 1 / (1 + np.exp(-2 * X[:, 0] - X[:, 1]))
    y = random.random(6000) < chances
    model = classifier().fit(X[:2000], y[:2000])
    assert log_loss(y[2000:], model.predict_proba(X[2000:])) < 1.08 * log_loss(y[2000:], chances[2000:])


@pytest.mark.exhaustive
def test_long_and_servedios_problem_is_solved_under_noise():
    random = np.random.default_rng(0)
    y, kind = random.choice([-1, 1], 6000), np.arange(6000)[:, None] % 4
    parts = [random.permuted(np.tile(np.arange(n) < k, (6000, 1)), axis=1) for n, k in ((11, 5), (10, 6))]
    X = np.where(np.select([kind == 0, kind == 1], [True, np.arange(21) < 11], np.hstack(parts)), 1, -1) * y[:, None]
    noisy = np.where(random.random(6000) < 0.1, -y, y)
    assert AdaptiveDriftClassifier(random_state=0).fit(X[:2000], noisy[:2000]).score(X[2000:], y[2000:]) > 0.97


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", [None, jd.losses.Interval(1)], ids=["default", "interval"])
def test_outliers_are_found_and_do_little_harm(loss):
    X, y, hit, test_X, test_y = with_outliers(0.2)
    model = regressor(loss=loss).fit(X, y)
    told = lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit(X[~hit], y[~hit])
    errors = [root_mean_squared_error(test_y, each.predict(test_X)) for each in (model, told)]
    assert errors[0] < 1.15 * errors[1]
    assert_finds(model, hit)


def test_with_many_examples_the_trial_is_the_model(monkeypatch):
    monkeypatch.setattr(_training, "_MANY", 500)
    monkeypatch.setattr(_training, "_ENOUGH_HELD_OUT", 40)
    X, y, hit, test_X, test_y = flipped_blobs(2, 0.2)
    model = classifier().fit(X, y)
    assert model.score(test_X, test_y) > 0.98
    assert_finds(model, hit)


@pytest.mark.exhaustive
def test_the_regressor_follows_the_units_of_its_targets():
    X, y, _, test_X, _ = with_outliers(0.1, 300)
    plain, moved = (regressor(max_rounds=40).fit(X, targets).predict(test_X) for targets in (y, 1024 * y + 2.0**30))
    assert (moved - 2.0**30) / 1024 == pytest.approx(plain, abs=1e-4)


def test_the_clock_runs_forward_at_a_level_potential():
    model = classifier().fit(*flipped_blobs(2, 0.2)[:2])
    moved = np.diff(model.clock_, prepend=0)
    running = (moved > 0) & (model.clock_ < 1)
    assert len(model.clock_) == len(model.potential_) == model.n_iter_
    assert moved.min() == 0
    assert running.sum() > 5
    assert model.potential_[running] == pytest.approx(model.potential_[0])


@pytest.mark.exhaustive
def test_a_designed_loss_becomes_a_learner():
    X, y, _, test_X, test_y = flipped_blobs(2, 0.1, 300)
    loss = jd.losses.Monotone(np.linspace(-2, 2, 9), 1, 0)
    own, default = classifier(loss=loss).fit(X, y), classifier().fit(X, y)
    assert own.score(test_X, test_y) > 0.96
    assert not np.allclose(own.decision_function(test_X), default.decision_function(test_X), atol=0.05)


def frame(count=400):
    random = np.random.default_rng(0)
    colours, size = random.choice(["red", "green", "blue", None], count), random.normal(size=count)
    size[::7] = np.nan
    X = pd.DataFrame(
        {"colour": pd.Categorical(colours), "size in cm": size, "count": pd.array([1, None] * (count // 2))}
    )
    return X, 2 * (colours == "green") + np.isnan(size)


@pytest.mark.parametrize(("make", "classes"), [(classifier, 2), (classifier, 4), (regressor, 4)])
def test_frames_are_learnt_and_the_model_travels(make, classes, tmp_path):
    X, y = frame()
    y = y if classes == 4 else y // 2
    model = make(max_rounds=100).fit(X, y)
    predict = "predict_proba" if make is classifier else "predict"
    assert model.score(X, y) > 0.99

    reordered = X.assign(colour=X["colour"].cat.reorder_categories(["red", "green", "blue"]))
    ours = getattr(model, predict)(X)
    assert np.array_equal(getattr(pickle.loads(pickle.dumps(model)), predict)(reordered), ours)
    assert np.array_equal(getattr(model, predict)(X.astype({"colour": object})), ours)

    model.to_lightgbm().save_model(tmp_path / "model.txt")
    plain = lightgbm.Booster(model_file=tmp_path / "model.txt").predict(reordered)
    assert plain == pytest.approx(ours[:, 1] if classes == 2 else ours, abs=1e-12)


def test_sparse_input_gives_the_dense_model():
    X, y, *_ = with_outliers(0, 300)
    X[X < 0.5] = 0
    dense, thin = (regressor(max_rounds=30).fit(each, y).predict(each) for each in (X, sparse.csc_array(X)))
    assert thin == pytest.approx(dense)


@pytest.mark.exhaustive
def test_weights_decide_between_labels_and_rows_of_no_weight_keep_their_places():
    X, y, hit, test_X, test_y = flipped_blobs(2, 0.1, 400)
    doubled, labels = np.vstack([X, X]), np.concatenate([1 - y, y])
    assert classifier().fit(doubled, labels, np.repeat([0.1, 1], 400)).score(test_X, test_y) > 0.9
    model = classifier().fit(doubled, labels, np.repeat([0, 1], 400))
    assert np.array_equal(model.given_up_, classifier().fit(X, y).given_up_ + 400)
    assert hit[model.given_up_ - 400].mean() > 0.9


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (classifier(), {"y": np.zeros(202)}, "2 to 100 classes"),
        (classifier(), {"y": np.arange(202) // 2}, "2 to 100 classes"),
        (classifier(), {"sample_weight": -np.ones(202)}, "none negative"),
        (classifier(loss=lambda s: 0 * s), {}, "must fall as the margin grows"),
        (regressor(), {"y": np.full(202, np.nan)}, "NaN"),
        (regressor(max_rounds=0), {}, "max_rounds"),
        (regressor(), {"X": pd.DataFrame({"day": pd.date_range("2020", periods=202)})}, "column 'day'"),
    ],
)
def test_bad_input_is_named(model, change, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": np.arange(202.0)[:, None], "y": np.arange(202) % 2} | change)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("make", [classifier, regressor])
def test_scikit_learns_checks(make):
    check_estimator(make(max_rounds=40))
