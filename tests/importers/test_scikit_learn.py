"""`from_sklearn`, against the pipelines' own predictions."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import linear_model as linear
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA, KernelPCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from support import get_shared_path

import sparsedeploy as sd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_NORMAL = np.random.default_rng(0).normal(size=(80, 5))
X = pd.DataFrame(_NORMAL * [1, 2, 0.1, 3, 0] + [0, 5, -2, 1, 7], columns=list("abcde"))
RESPONSES = pd.DataFrame(_NORMAL[:, :2] + 0.3 * _NORMAL[:, 3:] ** 2 + 10, columns=["fat", "water"])
Y_BINARY = pd.Series(np.where(_NORMAL[:, 0] > _NORMAL[:, 4], "yes", "no"), name="ill")
Y_MULTICLASS = _NORMAL[:, :3].argmax(axis=1)
SCALERS = [
    "passthrough",
    StandardScaler(),
    StandardScaler(with_mean=False),
    StandardScaler(with_std=False),
    MinMaxScaler((-1, 2)),
    make_pipeline(RobustScaler(), PCA(3, whiten=True)),
    make_pipeline(RobustScaler(with_centering=False), TruncatedSVD(4), MaxAbsScaler()),
]


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (linear.LogisticRegression(), Y_BINARY),
        (linear.LogisticRegression(), Y_MULTICLASS),
        (LinearDiscriminantAnalysis(), Y_BINARY),
        (LinearDiscriminantAnalysis(), Y_MULTICLASS),
        (make_pipeline(LinearDiscriminantAnalysis(n_components=1), linear.Ridge()), Y_MULTICLASS),
        (MLPClassifier((4, 3), "logistic", max_iter=3, random_state=0), Y_BINARY),
        (MLPClassifier(4, "tanh", max_iter=3, random_state=0), Y_MULTICLASS),
        (MLPRegressor(hidden_layer_sizes=4, max_iter=3, random_state=0), RESPONSES),
        (linear.Lasso(0.05), RESPONSES["fat"]),
        (linear.Ridge(fit_intercept=False), RESPONSES),
        (PLSRegression(2), RESPONSES),
        (PLSRegression(2, scale=False), RESPONSES["fat"]),
    ],
)
def test_predictions_survive_conversion_and_compaction(scaler, model, y):
    pipeline = make_pipeline(scaler, model).fit(X, y)
    network = sd.compact(sd.from_sklearn(pipeline, X))
    X_test = X * 1.5 - 1
    if network.head.class_count:
        assert (network.predict(X_test) == pipeline.predict(X_test)).all()
        np.testing.assert_allclose(
            network.predict_proba(X_test), pipeline.predict_proba(X_test), atol=1e-9
        )
    else:
        np.testing.assert_allclose(network.predict(X_test), pipeline.predict(X_test), atol=1e-9)


def test_grid_search_converts_to_one_layer_with_the_same_imputation():
    steps = SimpleImputer(), PCA(), linear.LogisticRegression()
    search = GridSearchCV(make_pipeline(*steps), {"pca__n_components": [1, 4]}, cv=2)
    with pytest.raises(sd.InputError, match="GridSearchCV: it has no best_estimator_"):
        sd.from_sklearn(search, X)
    network = sd.from_sklearn(search.fit(X, Y_MULTICLASS), X, Y_MULTICLASS)
    assert len(network.layers) == 1
    X_test = X.assign(b=np.nan)
    np.testing.assert_allclose(
        network.predict_proba(X_test), search.predict_proba(X_test), atol=1e-9
    )


def test_unpickled_imputer_is_converted():
    pipeline = make_pipeline(SimpleImputer(), linear.Ridge()).fit(X, RESPONSES)
    network, X_test = sd.from_sklearn(pickle.loads(pickle.dumps(pipeline)), X), X.assign(b=np.nan)
    np.testing.assert_allclose(network.predict(X_test), pipeline.predict(X_test))


def test_bare_estimator_takes_names_medians_and_rmse_from_the_data():
    model = linear.LinearRegression().fit(X, RESPONSES)
    shuffled = X[list("edcba")].assign(note="text")
    network = sd.from_sklearn(model, shuffled, RESPONSES)
    assert (network.inputs, network.outputs) == (list("abcde"), ["fat", "water"])
    np.testing.assert_allclose(network.head.rmse, (model.predict(X) - RESPONSES).std(ddof=0))
    filled = model.predict(X.assign(b=X["b"].median()))
    np.testing.assert_allclose(network.predict(X.assign(b=np.nan)), filled)
    assert not sd.from_sklearn(model, X.to_numpy()).head.rmse.any()


def test_manually_assigned_weights_are_converted():
    elm = json.loads(get_shared_path("peers/mice_elm.json").read_text())
    rows = pd.read_csv(get_shared_path("data/mice_protein.csv"))[elm["features"]].dropna()
    scaler, model = StandardScaler(), MLPClassifier(activation="logistic")
    scaler.mean_, scaler.scale_ = np.array(elm["mean"]), np.array(elm["scale"])
    model.coefs_ = [np.array(elm["W"]), np.array(elm["beta"])[:, None]]
    model.intercepts_ = [np.array(elm["b"]), np.array([elm["beta0"]])]
    model.classes_ = np.array(elm["classes"])
    network = sd.from_sklearn(make_pipeline(scaler, model), rows)
    hidden = expit((rows.to_numpy() - elm["mean"]) / elm["scale"] @ elm["W"] + elm["b"])
    expected = expit(hidden @ elm["beta"] + elm["beta0"])
    np.testing.assert_allclose(network.predict_proba(rows)[:, 1], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("steps", "y", "name"),
    [
        ([RandomForestClassifier(2)], Y_BINARY, "RandomForestClassifier"),
        ([KernelPCA(2), linear.Ridge()], RESPONSES, "KernelPCA"),
        ([MinMaxScaler(clip=True), linear.Ridge()], RESPONSES, "MinMaxScaler"),
        ([linear.PoissonRegressor(alpha=0)], RESPONSES["fat"], "PoissonRegressor"),
        ([linear.RidgeClassifier()], Y_BINARY, "RidgeClassifier"),
        ([linear.RANSACRegressor(random_state=0)], RESPONSES, "RANSACRegressor"),
        ([StandardScaler(), linear.SGDClassifier("log_loss")], Y_MULTICLASS, "SGDClassifier"),
        ([MLPClassifier(3, max_iter=2)], _NORMAL[:, :3] > 0, "MLPClassifier"),
    ],
)
def test_unsupported_step_is_rejected_by_name(steps, y, name):
    with pytest.raises(sd.InputError, match=f"cannot convert {name}"):
        sd.from_sklearn(make_pipeline(*steps).fit(X, y), X)


def test_unfitted_models_and_wrong_columns_are_rejected():
    with pytest.raises(sd.InputError, match="fitted"):
        sd.from_sklearn(make_pipeline(StandardScaler(), linear.Ridge()), X)
    with pytest.raises(sd.InputError, match=r"lacks.*'c'"):
        sd.from_sklearn(linear.Ridge().fit(X, RESPONSES), X.drop(columns="c"))
    with pytest.raises(sd.InputError, match="takes 5 columns, but is given 3"):
        sd.from_sklearn(linear.Ridge().fit(_NORMAL, RESPONSES), _NORMAL[:, :3])
