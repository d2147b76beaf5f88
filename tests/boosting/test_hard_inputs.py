"""Data as it really comes: uneven noise, rare classes, copies, frames of any library, and settings."""

import pickle
from decimal import Decimal

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

from tests.boosting.test_adaptive import classifier, flipped_blobs, regressor, with_outliers

pytestmark = pytest.mark.filterwarnings("ignore:the data cannot tell")


def confused(classes):
    X, truth, _, test_X, test_y = flipped_blobs(classes, 0, 1200)
    hit = (truth == 0) & (np.random.default_rng(2).random(len(truth)) < 0.3)
    return X, np.where(hit, 1, truth), hit, test_X, test_y


@pytest.mark.parametrize("classes", [2, 4])
def test_one_class_taken_for_the_next_is_found_and_reported(classes):
    X, y, hit, test_X, test_y = confused(classes)
    names = np.array(list("abcd"))
    model, expected = classifier().fit(X, names[y]), np.eye(classes)
    expected[0, :2] = 0.7, 0.3
    np.testing.assert_allclose(model.noise_matrix_, expected, atol=0.05)
    assert model.score(test_X, names[test_y]) > 0.98
    assert model.predict_true_proba(test_X)[test_y == 0, 0].mean() > 0.95
    assert (model.predict_proba(X) @ model.noise_matrix_)[:, 0].mean() == pytest.approx(np.mean(y == 0), abs=0.02)
    chances, scores = model.predict_proba(test_X), model.decision_function(test_X)
    np.testing.assert_allclose(model.to_lightgbm().predict(test_X), chances if classes > 2 else chances[:, 1])
    np.testing.assert_array_equal(names[scores.argmax(1) if classes > 2 else 1 * (scores > 0)], model.predict(test_X))
    assert average_precision_score(hit, -model.label_quality_) > 0.95
    report = model.suspects_
    assert len(np.setxor1d(report.index, np.flatnonzero(hit))) < 0.1 * hit.sum()
    assert report.iloc[0].tolist() == ["b", "a", pytest.approx(1, abs=0.01)]
    assert report.index.tolist() == model.given_up_.tolist()


@pytest.mark.exhaustive
def test_where_overlap_and_noise_look_alike_trusted_labels_decide():
    random = np.random.default_rng(3)
    X = random.normal(size=(4000, 2))
    truth = X[:, 0] + 0.5 * random.normal(size=4000) > 0
    labels = truth & (random.random(4000) < 0.75)
    with pytest.warns(UserWarning, match="cannot tell .* eval_set"):
        assert classifier().fit(X[:300], labels[:300]).unclear_pairs_ == [(False, True)]
    noisy, overlapping = (
        classifier().fit(X[:1500], labels[:1500], eval_set=(X[3500:], trusted[3500:])) for trusted in (truth, labels)
    )
    assert noisy.noise_matrix_[1, 0] == pytest.approx(0.25, abs=0.07)
    assert overlapping.noise_matrix_[1, 0] < 0.05


def test_probabilities_have_the_base_rate_and_rare_is_not_wrong():
    random = np.random.default_rng(0)
    X = random.normal(size=(9000, 6))
    y = random.random(9000) < 1 / (1 + np.exp(2.4 - 0.7 * X[:, 0]))
    chances = classifier().fit(X[:3000], y[:3000]).predict_proba(X[3000:])[:, 1]
    assert chances.mean() == pytest.approx(y[:3000].mean(), rel=0.08)
    assert log_loss(y[3000:], chances) < 0.98 * log_loss(y[3000:], np.full(6000, y.mean()))
    rare = np.arange(3000) < 120
    assert len(classifier().fit(X[:3000] + 0.4 * rare[:, None], rare).given_up_) < 6


def test_a_small_class_is_learnt():
    random = np.random.default_rng(0)
    y = np.tile(np.repeat([0, 1, 2], [990, 990, 20]), 2)
    X = random.normal(size=(4000, 4)) + 4 * np.eye(4)[y]
    model = classifier().fit(X[:2000], y[:2000])
    assert model.score(X[2000:][-20:], y[-20:]) > 0.7
    assert model.predict_proba(X[2000:])[:, 2].mean() == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize("outliers", [0, 0.1])
def test_a_large_target_that_a_feature_explains_is_learnt(outliers):
    random = np.random.default_rng(0)
    X = np.column_stack([random.normal(size=3000), random.random(3000) < 0.01])
    y = X[:, 0] + 100 * X[:, 1] + (random.random(3000) < outliers) * random.uniform(10, 1000, 3000)
    predictions = regressor(max_rounds=500).fit(X, y).predict([[0.5, 1], [0.5, 0]])
    np.testing.assert_allclose(predictions, [100.5, 0.5], rtol=0.03, atol=0.1)


def test_copies_of_a_row_are_its_weight():
    X, y, hit, test_X, _ = flipped_blobs(2, 0.2, 500)
    counts = np.random.default_rng(0).poisson(2, 500)
    rows = np.repeat(np.arange(500), counts)
    copied, weighted = classifier().fit(X[rows], y[rows]), classifier().fit(X, y, counts)
    np.testing.assert_array_equal(copied.predict_proba(test_X), weighted.predict_proba(test_X))
    assert copied.noise_ == pytest.approx(hit[rows].mean(), abs=0.03)
    assert set(copied.given_up_) == set(np.flatnonzero(np.isin(rows, weighted.given_up_)))


@pytest.mark.exhaustive
def test_class_weights_are_sample_weights_that_leave_the_noise_alone():
    random = np.random.default_rng(0)
    X = random.normal(size=(600, 2))
    y = X[:, 0] + 0.5 * random.normal(size=600) > 1
    balanced = classifier(class_weight="balanced").fit(X, y)
    by_row = classifier().fit(X, y, (300 / np.bincount(y))[y.astype(int)])
    np.testing.assert_allclose(balanced.predict_proba(X), by_row.predict_proba(X), atol=1e-6)
    assert classifier(class_weight={1: 4}).fit(*confused(2)[:2]).noise_matrix_[0, 1] == pytest.approx(0.3, abs=0.05)


def test_a_column_may_change_its_library_or_type():
    random = np.random.default_rng(0)
    codes, size = random.choice([10, 20, 30], 200), random.normal(size=200).round(3)
    X, y = pd.DataFrame({"code": codes.astype(str), "size": np.r_[np.nan, size[1:]]}), (codes == 20) + size
    model = regressor(max_rounds=60).fit(X, y)
    assert model.score(X, y) > 0.9
    expected, in_polars = model.predict(X), pl.DataFrame({"code": codes.astype(str), "size": X["size"].to_numpy()})
    for alike in (
        X.assign(size=[pd.NA, *size[1:]]),
        X.assign(size=[None, *map(Decimal, size[1:])]),
        in_polars.cast({"code": pl.Categorical}),
    ):
        np.testing.assert_array_equal(regressor(max_rounds=60).fit(alike, y).predict(alike), expected)
    for alike in (
        X.assign(code=codes),
        X.assign(code=1.0 * codes),
        in_polars.cast({"code": pl.Enum(["30", "10", "20"])}),
    ):
        np.testing.assert_array_equal(model.predict(alike), expected)
    for changed in (X.assign(code=codes + 1), X.assign(size="large")):
        with pytest.raises(ValueError, match="has changed its type"):
            model.predict(changed)
    binned = X.assign(size=pd.cut(size, 8))
    assert pickle.loads(pickle.dumps(regressor(max_rounds=60).fit(binned, y))).score(binned, y) > 0.85


def test_features_that_never_vary_give_the_constant_model():
    X, y = np.zeros((300, 2)), np.arange(300) % 4
    np.testing.assert_allclose(classifier(max_rounds=10).fit(X, y > 0).predict_proba(X[:1]), [[0.25, 0.75]], atol=1e-3)
    assert np.ptp(regressor(max_rounds=10).fit(X, y).predict(X + np.arange(300)[:, None])) == 0


def test_a_tree_setting_is_obeyed_or_refused_and_can_be_searched():
    X, y, *_ = with_outliers(0, 300)
    alias, main = (
        regressor(max_rounds=10, tree_params={name: 60}) for name in ("min_child_samples", "min_data_in_leaf")
    )
    np.testing.assert_array_equal(alias.fit(X, y).predict(X), main.fit(X, y).predict(X))
    assert max(tree["num_leaves"] for tree in alias.to_lightgbm().dump_model()["tree_info"]) <= 5
    for name in ("num_leavs", "linear_tree", "scale_pos_weight"):
        with pytest.raises(ValueError, match=f"cannot take '{name}'"):
            regressor(tree_params={name: 2}).fit(X, y)
    search = GridSearchCV(regressor(max_rounds=20, tree_params=None), {"tree_params__num_leaves": [2, 8]}, cv=2)
    assert search.fit(X, y).best_estimator_.tree_params == {"num_leaves": 8}


def test_the_callers_limit_on_threads_holds_and_random_trees_get_fresh_seeds(monkeypatch):
    seeds, reset = [], lightgbm.Booster.reset_parameter

    def watched(booster, params):
        assert booster.params["num_threads"] == 1
        seeds.extend([params["extra_seed"]] if "extra_trees" in params else [])
        return reset(booster, params)

    monkeypatch.setattr(lightgbm.Booster, "reset_parameter", watched)
    X = np.random.default_rng(0).normal(size=(1000, 200))
    with threadpool_limits(1):
        classifier(max_rounds=15).fit(X, X[:, 0] > 0)
    assert len(set(seeds[:3])) == 3


def test_setting_a_fraction_of_rows_keeps_its_frequency():
    model = regressor(tree_params={"bagging_freq": 5}).set_params(tree_params__subsample=0.7)
    assert model.tree_params == {"bagging_freq": 5, "bagging_fraction": 0.7}


def test_mistakes_that_fall_on_the_hard_rows_are_listed():
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 3))
    labels = (X + 0.8 * random.normal(size=X.shape)).argmax(1)
    wrong, weights = labels != X.argmax(1), np.arange(1500) > 0
    model = classifier().fit(X, labels, weights)
    assert model.noise_ > wrong.mean() / 3
    assert wrong[model.given_up_].mean() > 0.9
    assert average_precision_score(wrong[1:], -model.label_quality_[1:]) > 0.9
    assert np.isnan(model.label_quality_[0])
    assert (np.diff(model.label_quality_[model.given_up_]) >= 0).all()


@pytest.mark.parametrize("share", [0.05, 0.55])
def test_a_target_that_is_mostly_zero_has_no_outliers(share):
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 3))
    y = np.where(
        X[:, 0] + 0.3 * random.normal(size=3000) > np.quantile(X[:, 0], 1 - share), random.uniform(1, 100, 3000), 0
    )
    model = regressor().fit(X, y)
    assert len(model.given_up_) < 0.02 * np.count_nonzero(y)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.08)


def test_a_setting_may_be_an_array():
    X, y = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200.0)
    array, listed = (
        regressor().set_params(tree_params={"monotone_constraints": each}).fit(X, y).predict(X)
        for each in (np.array([1, 0, 0]), [1, 0, 0])
    )
    np.testing.assert_array_equal(array, listed)


def test_categories_that_lightgbm_cannot_take_are_refused_at_export():
    y = np.arange(100.0)
    frames = (
        pd.DataFrame({"age": pd.cut(y, 4)}),
        pl.DataFrame({"age": pl.Series(list("ab") * 50, dtype=pl.Categorical)}),
    )
    for X in frames:
        model = regressor().fit(X, y)
        with pytest.raises(ValueError, match="column 'age'"):
            model.to_lightgbm()


def test_a_fit_that_fails_leaves_no_model():
    X, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) % 2
    for model in (classifier(), classifier().fit(X, y)):
        with pytest.raises(ValueError, match="classes"):
            model.fit(X, 0 * y)
        with pytest.raises(NotFittedError):
            model.predict(X)
