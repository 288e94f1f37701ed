"""The linear discriminant family, against Bayes' rule for Gaussian classes."""

import numpy as np
import pytest
from scipy.special import softmax

from sparsedeploy.estimators.preprocessors.base import FittedPreprocessor
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.training.search.families import fit_lda, fit_path
from sparsedeploy.training.tasks import ClassificationTask


@pytest.mark.parametrize("priors", [(0.8, 0.2), (0.2, 0.5, 0.3)])
def test_scale_tempers_the_likelihoods_but_not_the_priors(priors):
    random = np.random.default_rng(0)
    y, means = random.choice(len(priors), 20_000, p=priors), random.normal(0, 1, (len(priors), 3))
    X = means[y] + random.normal(size=(len(y), 3))
    task = ClassificationTask(TrainingSet.from_data(X, y, is_classification=True))
    for (_, scale), model in fit_path(
        fit_lda, (), None, task, FittedPreprocessor((), X), 0
    ).items():
        log_likelihoods = X[:50] @ means.T - (means**2).sum(axis=1) / 2
        expected = softmax(scale * log_likelihoods + np.log(priors), axis=1)
        np.testing.assert_allclose(softmax(model(X[:50]), axis=1), expected, atol=0.02)
