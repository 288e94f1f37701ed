"""`explain`: its coefficients reproduce the predictions, and it ranks the true markers first."""

import io

import numpy as np
import pandas as pd
import pytest
from deployed import TABLES, make_stream_network
from scipy.special import logit, softmax
from support import run_cli

import sparsedeploy as sd
from sparsedeploy.network.influence import rank_inputs
from sparsedeploy.training.resampling import record_resampling


@pytest.fixture(scope="module")
def markers():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(120, 30)) * 10.0 ** rng.integers(-2, 3, 30) + 5)
    X = X.add_prefix("g").rename(columns={"g1": "=1+1"})
    scaled = (X - X.mean()) / X.std()
    y = np.where(
        3 * scaled["g0"] - 2 * scaled["=1+1"] + rng.normal(size=120) > 1, "case", "control"
    )
    return X, sd.search(X, y, model="lasso", transform="none", random_state=0)


def test_coefficients_give_the_log_odds_of_the_positive_class(markers):
    X, network = markers
    table = sd.explain(network).set_index("input")
    reconstructed = X[table.index] @ table["coefficient"] + table["intercept"].iloc[0]
    assert reconstructed.to_numpy() == pytest.approx(logit(network.predict_proba(X)[:, 0]))
    assert sorted(table.index) == sorted(network.inputs) and set(table["output"]) == {"case"}
    assert table["direction"][:2].to_dict() == {"g0": "positive", "=1+1": "negative"}
    assert table["selection_frequency"][:2].min() > 0.9
    assert table["importance"].sum() == pytest.approx(1)


@pytest.mark.parametrize("kind", ["logarithm", "snv", "total"])
def test_formulas_and_coefficients_reproduce_the_prediction(kind):
    network, X = TABLES[kind]()
    numbers, names = X[:, :4], network.inputs[:4]
    mean = numbers.mean(axis=1, keepdims=True)
    template, values = {
        "logarithm": ("ln({})", np.log(numbers)),
        "snv": ("snv({})", (numbers - mean) / numbers.std(axis=1, ddof=1, keepdims=True)),
        "total": (f"{{}} / mean({', '.join(names)})", numbers / mean),
    }[kind]
    features = pd.DataFrame(values, columns=list(map(template.format, names)))
    features["site = Köln"], features["site = 2nd"] = 1.0 * (X[:, 4] == 1), 1.0 * (X[:, 4] == 2)
    reconstructed = np.column_stack(
        [
            features[rows["feature"]] @ rows["coefficient"].to_numpy() + rows["intercept"].iloc[0]
            for _, rows in sd.explain(network).groupby("output", sort=False)
        ]
    )
    if network.head.class_count:
        assert softmax(reconstructed, axis=1) == pytest.approx(network.predict_proba(X))
    else:
        assert (np.exp(reconstructed) if kind == "logarithm" else reconstructed) == pytest.approx(
            network.scores(X)
        )


def test_window_features_are_named_with_their_channels():
    table = sd.explain(make_stream_network(n_classes=0)[0]).set_index("feature")
    assert table.loc["maximum of az[t] - ay[t], t = 0 to 19", "input"] == "ay, az"


def test_importances_of_a_hidden_layer_match_finite_differences():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 4)) * [1, 1000, 0.001, 1]
    y = np.tanh(X[:, 1] / 1000) - 500 * X[:, 2] + 0.1 * X[:, 3] ** 2
    network = sd.compact(sd.ELMRegressor(60, alpha=1e-4, random_state=0).fit(X, y).to_network())
    steps = np.diag(X.std(axis=0)) * 1e-4
    slopes = np.array([np.linalg.norm(network.predict(X + s) - network.predict(X)) for s in steps])
    importances = dict(rank_inputs(network))
    assert [importances[name] for name in network.inputs] == pytest.approx(
        slopes / slopes.sum(), abs=0.02
    )
    table = sd.explain(network).set_index("input")
    assert table["direction"][:3].to_dict() == {"x1": "positive", "x2": "negative", "x3": "mixed"}
    assert "coefficient" not in table


def test_coefficients_size_and_stability_are_listed_by_cluster():
    rng = np.random.default_rng(1)
    X, is_first_cluster = rng.normal(size=(90, 3)), np.arange(90) < 30
    X[:, 0] += 8 * is_first_cluster
    y = np.where(is_first_cluster, 3, -2) * X[:, 1] + 0.05 * rng.normal(size=90)
    network = sd.search(X, y, model="cw-spls", clusters=2, local="ols", folds=3, random_state=0)
    rows = sd.explain(network).query("input == 'x1'").sort_values("cluster_size")
    assert rows["coefficient"].tolist() == pytest.approx([3, -2], abs=0.05)
    assert rows["cluster_size"].tolist() == [30, 60] and rows["cluster_stability"].min() > 0.95
    assert rows["cluster"].tolist() == network.predict_cluster(X[[0, -1]]).tolist()

    # Against a refit without clusters, the larger one has two thirds of the rows in common.
    single = sd.compact(sd.LinearRegressor("l1", 0.5).fit(X, X[:, 2]).to_network())
    record = record_resampling(network, X, [network, single], ["x0", "x1", "x2"]).training
    assert sorted(record["resampling"]["stability"]) == pytest.approx([0.5, (1 + 2 / 3) / 2])
    assert record["resampling"]["selected"] == {"x0": 0.5, "x1": 0.5, "x2": 1.0}


def test_the_command_escapes_formulas_and_replaces_only_unedited_output(capsys, tmp_path, markers):
    model, output = tmp_path / "model.json", tmp_path / "markers.csv"
    sd.save(markers[1], model)
    assert run_cli(capsys, "explain", model, "-o", output)[0] == 0
    assert run_cli(capsys, "explain", model, "-o", output)[0] == 0
    table = pd.read_csv(io.StringIO(run_cli(capsys, "explain", model)[1]))
    assert table.equals(pd.read_csv(output)) and table["input"][1] == "'=1+1"
    assert table["coefficient"].tolist() == pytest.approx(sd.explain(markers[1])["coefficient"])

    for edited in (table.assign(pathway="mine"), table.assign(input="mine")):
        edited.to_csv(output, index=False)
        assert run_cli(capsys, "explain", model, "-o", output)[0] == 2
        assert "mine" in output.read_text()
