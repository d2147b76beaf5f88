"""Answers that owe nothing to jaxdrift."""

import itertools

import numpy as np
from scipy import integrate, optimize, stats
from scipy.special import ndtr


def interval(delta, half_width, s=0.0, theta=1.0, deviation=1.0):
    """The potential of the interval loss in closed form."""
    root, drift = deviation * np.sqrt(theta), delta * theta
    tail = np.exp(-2 * half_width * delta / deviation**2) * ndtr((drift - half_width - np.abs(s)) / root)
    return ndtr((np.abs(s) - half_width - drift) / root) + tail


def gaussian_mean(function, mean, breaks=()):
    return integrate.quad(lambda s: function(s) * stats.norm.pdf(s - mean), mean - 12, mean + 12, points=breaks)[0]


def line_recursion(loss, delta, rounds):
    """Recursion (5) over every reachable point, with steps ±1/√T and drift δ/T."""
    potential = loss((2 * np.arange(rounds + 1) - rounds) / np.sqrt(rounds))
    for _ in range(rounds):
        potential = (potential[1:] + potential[:-1] - delta / np.sqrt(rounds) * np.abs(np.diff(potential))) / 2
    return potential[0]


def dual_vertices(norm, dimension):
    """The corners of the set of drifts of size 1."""
    if norm == 1:
        return np.array(list(itertools.product([-1, 1], repeat=dimension)))
    return np.vstack([np.eye(dimension), -np.eye(dimension)])


def round_value(following, steps, delta, vertices):
    """One round of (2) by linear programs: the least, over the drift's corners, of the best mean potential."""
    constraints = np.vstack([np.ones(len(steps)), steps.T])
    return min(-optimize.linprog(-following, A_eq=constraints, b_eq=[1, *delta * u]).fun for u in vertices)


def central_difference(function, x, step=1e-5):
    return np.asarray(function(x + step) - function(x - step)) / (2 * step)


def expert_steps(experts):
    """Each expert's gain less the last one's, for every outcome."""
    gains = np.array(list(itertools.product([0, 1], repeat=experts)))
    return np.unique(gains[:, :-1] - gains[:, -1:], axis=0)


def regret(s):
    return s.max().clip(0)
