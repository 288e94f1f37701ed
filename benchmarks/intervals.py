"""The coverage of the 95% confidence intervals of `evaluate`, on simulated test sets."""

import sys
from functools import partial

import numpy as np
from common import print_table

import sparsedeploy as sd

# (subject count, rows per subject). One row per subject means that there are no groups.
DESIGNS = [(30, 1), (100, 1), (1000, 1), (6, 50), (12, 50), (30, 20)]
POPULATION_SIZE = 400_000


def simulate_subjects(rng, task, subject_count, row_count):
    """Each subject has a random offset and a random noise level."""
    groups = np.repeat(np.arange(subject_count), row_count)
    offset, noise = rng.normal(size=(2, subject_count, 3))[:, groups]
    X = 0.5 * offset + np.exp(0.25 * noise) * rng.normal(size=offset.shape)
    if task == "response":
        y = rng.normal(size=len(X))
        return X + 2 * y[:, None], y, groups
    y = rng.choice(3, len(X)) if task == "three classes" else 1 * (rng.random(len(X)) < 0.25)
    return X + 2 * np.eye(3)[y], y, groups


def main(repeat_count):
    rng = np.random.default_rng(0)
    rows = []
    for task in ("two classes", "three classes", "response"):
        estimator = sd.LinearRegressor if task == "response" else sd.LinearClassifier
        network = estimator("l2", 0.01).fit(*simulate_subjects(rng, task, 200, 1)[:2]).to_network()
        prevalence = 0.05 if task == "two classes" else None
        evaluate = partial(sd.evaluate, network, prevalence=prevalence, device=False)
        population_scores = evaluate(*simulate_subjects(rng, task, POPULATION_SIZE, 1)[:2]).scores
        covered = {key: [] for key in population_scores}
        for design in DESIGNS:
            results = [
                evaluate(*simulate_subjects(rng, task, *design)) for _ in range(repeat_count)
            ]
            for key, expected in population_scores.items():
                intervals = [result.scores[key] for result in results if key in result.scores]
                covered[key].append(np.mean([i.low <= expected.value <= i.high for i in intervals]))
        rows += [
            [f"{task}: {key}", *(f"{coverage:.3f}" for coverage in coverages)]
            for key, coverages in covered.items()
        ]
    titles = [f"{n} rows" if size == 1 else f"{n} subjects" for n, size in DESIGNS]
    print_table(["score", *titles], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
