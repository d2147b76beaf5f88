"""The settings of LightGBM that shape a tree. Its others would be ignored under a game's weights, or spoil them."""

from collections.abc import Mapping

import numpy as np

from jaxdrift.games._paths import suggestion

TreeParams = dict[str, object]

# Each setting, and then its aliases.
_SETTINGS = """
num_leaves num_leaf max_leaves max_leaf max_leaf_nodes, max_depth, learning_rate shrinkage_rate eta,
min_data_in_leaf min_data_per_leaf min_data min_child_samples min_samples_leaf,
min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian min_child_weight,
min_gain_to_split min_split_gain, max_delta_step max_tree_output max_leaf_output, path_smooth,
lambda_l1 reg_alpha l1_regularization, lambda_l2 reg_lambda lambda l2_regularization, extra_trees extra_tree,
feature_fraction sub_feature colsample_bytree, feature_fraction_bynode sub_feature_bynode colsample_bynode,
bagging_fraction sub_row subsample bagging, bagging_freq subsample_freq,
cat_l2, cat_smooth, min_data_per_group, max_cat_threshold, max_cat_to_onehot,
monotone_constraints mc monotone_constraint monotonic_cst,
monotone_penalty monotone_splits_penalty ms_penalty mc_penalty,
monotone_constraints_method monotone_constraining_method mc_method, interaction_constraints,
feature_contri feature_contrib fc fp feature_penalty,
cegb_tradeoff, cegb_penalty_split, cegb_penalty_feature_lazy, cegb_penalty_feature_coupled,
max_bin max_bins, max_bin_by_feature, min_data_in_bin, bin_construct_sample_cnt subsample_for_bin,
use_missing, zero_as_missing, enable_bundle is_enable_bundle bundle, histogram_pool_size hist_pool_size,
verbosity verbose, num_threads num_thread nthread nthreads n_jobs, deterministic, force_col_wise
"""
_MAIN_NAMES = {name: setting.split()[0] for setting in _SETTINGS.split(",") for name in setting.split()}


def as_tree_params(given: Mapping[str, object] | None) -> TreeParams:
    """Under their main names, which LightGBM prefers to any alias."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"tree_params must be a dict, such as {{'num_leaves': 63}}, not {given!r}")
    params: TreeParams = {}
    for name, setting in (given or {}).items():
        value = np.asarray(setting).tolist() if hasattr(setting, "__array__") else setting
        if name == "linear_tree" and not value:
            continue
        if name not in _MAIN_NAMES:
            raise ValueError(
                f"tree_params cannot take {name!r}, since the game sets the loss, the leaves and the rounds (see "
                f"class_weight, max_rounds and random_state); {suggestion(name, set(_MAIN_NAMES.values()))}"
            )
        if params.setdefault(_MAIN_NAMES[name], value) != value:
            raise ValueError(f"tree_params sets {_MAIN_NAMES[name]!r} twice, once as {name!r}")
    return params
