"""The adaptive classifier beside LightGBM and cleanlab, on labels that are really wrong.

    python scripts/benchmarks/real_noise.py FOLDER

Each .npz file in the folder holds `X`, the `noisy` labels, the `gold` ones, and a clean `X_test` and `y_test`. The
manual's figures are for these sets, which we may not pass on:

- music: genres, each from one crowd worker (Rodrigues, Pereira and Ribeiro), with the published features.
- agnews: 3,000 news topics from the "Med" file of NoisyAG-News, as 100 singular vectors of TF-IDF.
- yoruba: news topics by keyword rules (Hedderich and others, 2020), with such features of their characters.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from real_data import cleaned, error_of, f1, peer
from sklearn.metrics import average_precision_score

from jaxdrift.boosting import AdaptiveDriftClassifier


def measure(path):
    data = np.load(path)
    X, y, is_wrong = data["X"], data["noisy"], data["noisy"] != data["gold"]
    ours, rival = AdaptiveDriftClassifier(random_state=0, n_jobs=1).fit(X, y), cleaned(X, y, 0).get_label_issues()
    return {
        "set": path.stem,
        "wrong": is_wrong.mean(),
        "noise_": ours.noise_,
        "error": error_of(ours, data["X_test"], data["y_test"]),
        "LightGBM's": error_of(peer(X, y, 0, n_jobs=1), data["X_test"], data["y_test"]),
        "average precision": average_precision_score(is_wrong, -ours.label_quality_),
        "cleanlab's precision": average_precision_score(is_wrong, -rival["label_quality"]),
        "F1": f1(ours.given_up_, is_wrong),
        "cleanlab's F1": f1(np.flatnonzero(rival["is_label_issue"]), is_wrong),
    }


if __name__ == "__main__":
    rows = Parallel(-1)(map(delayed(measure), sorted(Path(sys.argv[1]).glob("*.npz"))))
    print(pd.DataFrame(rows).round(3).to_string(index=False))
