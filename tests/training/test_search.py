"""sd.search: budgets are enforced, selection follows its rules, and the score is unbiased."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from support import require_program

import sparsedeploy as sd
from sparsedeploy.datasets.clusters import simulate_clusters
from sparsedeploy.errors import ToleranceError
from sparsedeploy.estimators.training_set import TrainingSet
from sparsedeploy.network.file import compute_fingerprint
from sparsedeploy.progress import Progress
from sparsedeploy.training import finalization, tasks
from sparsedeploy.training.options import parse_options
from sparsedeploy.training.problem import build_problem
from sparsedeploy.training.search.budget import Budget
from sparsedeploy.training.search.cross_validation import (
    CrossValidator,
    ModelFamily,
    TransformConfig,
)
from sparsedeploy.training.search.families import fit_path, fit_ridge
from sparsedeploy.training.search.search import prepare_search
from sparsedeploy.training.search.splits import SplitPlan
from sparsedeploy.training.search.successive_halving import run_successive_halving
from sparsedeploy.training.tasks import Task, create_task
from sparsedeploy.verification.cost import measure_network


def estimate_usage(budget, network, progress=None):
    return budget.estimate_usage(network)


@pytest.fixture(scope="module")
def wine():
    return load_wine(return_X_y=True, as_frame=True)


@pytest.fixture(scope="module")
def rings():
    """No linear model beats a guess."""
    X = np.random.default_rng(0).normal(size=(900, 5))
    y = np.where(np.hypot(X[:, 1], X[:, 3]) < 1.18, "inside", "outside")
    return X[:300], y[:300], X[300:], y[300:]


def run_search(X, y, groups=None, **options):
    """Two folds keep it short."""
    return sd.search(X, y, groups, **{"random_state": 0, "folds": 2} | options)


def get_chosen_row(network):
    (row,) = [row for row in network.training["tradeoff"]["candidates"] if row["chosen"]]
    return row


def test_default_search_is_accurate_and_lists_cheaper_models(rings, tmp_path):
    X, y, new_X, new_y = rings
    network = run_search(X, y)
    assert np.mean(network.predict(new_X) == new_y) > 0.92
    *cheaper, chosen = network.training["tradeoff"]["candidates"]
    assert chosen["chosen"] and chosen["score"] == network.training["validation"]["score"]
    assert min(row["score"] for row in cheaper) < chosen["score"] - 0.1
    sd.save(network, tmp_path / "model.json")
    assert sd.load(tmp_path / "model.json").training == network.training


def test_many_weak_inputs_are_not_traded_for_cycles():
    rng = np.random.default_rng(0)
    y = np.arange(1060) % 2
    X = rng.normal(size=(1060, 300)) + 0.4 * y[:, None]
    network = run_search(X[:60], y[:60])
    assert np.mean(network.predict(X[60:]) == y[60:]) > 0.95


@pytest.mark.parametrize("kind", ["elm", "mlp"])
def test_budget_search_uses_the_named_model_kind(rings, kind):
    X, y, new_X, new_y = rings
    network = run_search(X[:150], y[:150], model=kind, max_inputs=5 if kind == "elm" else 2)
    assert network.training["model"] == kind
    if kind == "elm":  # its hidden weights are still those that were drawn
        levels = network.layers[0].weights / np.abs(network.layers[0].weights).max() * 127
        assert levels == pytest.approx(levels.round())
    assert np.mean(network.predict(new_X) == new_y) > 0.8


def test_few_inputs_separate_many_classes():
    rng = np.random.default_rng(0)
    y = np.arange(560) % 4
    X = rng.normal(size=(560, 200))
    X[:, :8] += 3 * np.eye(4)[y].repeat(2, axis=1)
    network = run_search(X[:60], y[:60], max_inputs=8)
    assert len(network.inputs) <= 8
    assert np.mean(network.predict(X[60:]) == y[60:]) > 0.95


@pytest.mark.parametrize("kind", ["lasso", "elm"])
def test_search_respects_max_inputs_with_tied_features(kind):
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = rng.normal(size=(60, 30))
    X[:, :8] = 0.3 * X[:, :8] + 2 * y[:, None]
    network = run_search(X, y, model=kind, max_inputs=2, unknown_rate=0)
    assert 0 < len(network.inputs) <= 2 and np.mean(network.predict(X) == y) > 0.95


@pytest.mark.parametrize(
    "limits",
    [
        {"max_cycles": 1700, "max_flash": 1500, "core": "m0plus", "missing": [-200]},
        {"max_flash": 200, "encoder": False},
        {"max_cycles": 400, "chip": "stm32l4", "entry": "with_encoder"},
    ],
)
def test_the_saved_model_fits_a_budget_that_binds(wine, limits, tmp_path):
    require_program("arm-none-eabi-gcc")
    sd.save(run_search(*wine, model="lasso", **limits), tmp_path / "model.json")
    network = sd.load(tmp_path / "model.json")
    profile = measure_network(network, limits.get("core", "m4"), limits.get("chip"))
    entry = limits.get("entry", "predict" if "encoder" in limits else None)
    cost = profile.costs[entry] if entry else profile.max_cost
    assert network.novelty_detector and list(network.source.missing) == limits.get("missing", [])
    for name in ("flash", "ram", "cycles"):
        assert (
            get_chosen_row(network)[name]
            == getattr(cost, name)
            <= limits.get(f"max_{name}", np.inf)
        )
    assert not all(row["fits"] for row in network.training["tradeoff"]["candidates"])
    assert get_chosen_row(network)["score"] > 0.8


def test_budget_is_enforced_by_measurement_not_by_estimate(wine, monkeypatch):
    require_program("arm-none-eabi-gcc")
    network, budget = run_search(*wine, model="ridge", alpha=1), Budget(core="m0plus")
    assert budget.estimate_usage(network) == pytest.approx(budget.measure_usage(network), rel=0.3)

    estimate = Budget.estimate_usage
    monkeypatch.setattr(
        Budget, "estimate_usage", lambda *a: estimate(*a)._replace(cycles=estimate(*a).cycles / 10)
    )
    network = run_search(*wine, max_cycles=100, encoder=False, model="lasso")
    assert measure_network(network, "m4", entries=["predict"]).max_cost.cycles <= 100


@pytest.mark.parametrize("seed", [0, 1])
def test_a_larger_budget_is_used_and_does_not_lower_the_accuracy(seed, monkeypatch):
    """Four classes with quadratic boundaries. The estimate replaces the compiler, for speed."""
    require_program("arm-none-eabi-gcc")
    monkeypatch.setattr(Budget, "measure_usage", estimate_usage)
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(5400, 10))
    logits = X @ rng.normal(size=(10, 4)) + np.square(X[:, :4] + X[:, 4:8])
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    options = {"model": "mlp", "folds": 3, "encoder": False, "unknown_rate": 0, "random_state": 0}
    fitted = prepare_search(X[:400], y[:400], parse_options(**options, max_cycles=10**6))
    limits = np.array([100, 200, 400, 800, 1600, 10**6])
    networks = [fitted.select_network(parse_options(**options, max_cycles=n)) for n in limits]
    accuracies = np.array([np.mean(network.predict(X[400:]) == y[400:]) for network in networks])
    cycles = np.array([get_chosen_row(network)["cycles"] for network in networks])
    standard_errors = np.sqrt(accuracies * (1 - accuracies) / 5000)
    assert (accuracies >= np.maximum.accumulate(accuracies) - standard_errors).all()
    assert (cycles <= limits).all() and (cycles[:4] > limits[:4] / 2).all()
    assert accuracies[-1] > accuracies[0] + 0.1


def test_budgets_that_share_fits_select_what_separate_searches_do(wine, monkeypatch):
    require_program("arm-none-eabi-gcc")
    monkeypatch.setattr(Budget, "measure_usage", estimate_usage)
    options = {"model": "elm", "encoder": False, "unknown_rate": 0, "random_state": 0}
    shared = prepare_search(*wine, parse_options(**options, max_cycles=10**6))
    shared.select_network(parse_options(**options, max_cycles=10**6))
    actual = shared.select_network(parse_options(**options, max_cycles=300))
    expected = sd.search(*wine, **options, max_cycles=300)
    assert compute_fingerprint(actual) == compute_fingerprint(expected)


def test_a_model_without_a_fixed_point_form_is_replaced_by_the_next_best(wine, monkeypatch):
    def calibrate_unless_ridge(network, X):
        if "ridge" in network.training["model"]:
            raise ToleranceError("no form is within the tolerance")
        return network

    monkeypatch.setattr(finalization, "calibrate", calibrate_unless_ridge)
    notes = []
    network = run_search(wine[0][::2], wine[1][::2], progress=notes.append, unknown_rate=0)
    assert "ridge" not in network.training["model"]
    assert network.training["validation"]["score"] > 0.8
    named = run_search(*wine, model="ridge", progress=notes.append)
    assert named.training["model"] == "ridge" and "cannot be exported as C" in notes[-1]


def test_a_sample_of_many_rows_has_every_class(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_LOSS_ROWS", 10)
    y = np.r_[np.zeros(997, dtype=int), 1, 2, 3]
    training_set = TrainingSet.from_data(np.ones((1000, 1)), y, is_classification=True)
    rows, loss = create_task(training_set).build_loss(0)
    assert np.bincount(y[rows]).tolist() == loss.targets.sum(axis=1).tolist() == [7, 1, 1, 1]


def test_infeasible_budget_reports_the_minimum_resource_usage(wine):
    require_program("arm-none-eabi-gcc")
    usage_pattern = r"takes \d+ inputs?, [\d,]+ bytes of flash, \d+ bytes of RAM, [\d,]+ cycles"
    with pytest.raises(
        sd.BudgetError, match=f"no model fits 20 bytes of flash on m4.*{usage_pattern}"
    ):
        run_search(*wine, max_flash=20, model="ridge", unknown_rate=0)


def test_only_a_budget_for_the_chip_needs_a_compiler(wine, monkeypatch):
    with_compiler = run_search(*wine, max_inputs=3, model="lasso")
    monkeypatch.setenv("PATH", "")
    without_compiler = run_search(*wine, max_inputs=3, model="lasso")
    assert len(without_compiler.inputs) <= 3
    assert (compute_fingerprint(without_compiler), without_compiler.training) == (
        compute_fingerprint(with_compiler),
        with_compiler.training,
    )
    with pytest.raises(sd.InputError, match="gcc-arm-none-eabi"):
        run_search(*wine, max_cycles=1000)


def test_ridge_under_a_budget_takes_many_classes_and_columns():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 10
    X = rng.normal(size=(400, 150)) + rng.normal(size=(10, 150))[y]
    network = run_search(X, y, model="ridge", max_inputs=150, unknown_rate=0)
    assert network.training["validation"]["score"] > 0.95


def make_interleaved_folds(row_count, fold_count):
    """Row i is in fold i % fold_count."""
    fold_indices = np.arange(row_count) % fold_count
    return [
        (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in range(fold_count)
    ]


def predict_out_of_fold(monkeypatch, X, y, **options):
    """Return the predictions that the search scores."""
    calls, summarize = [], Task.summarize_predictions
    with monkeypatch.context() as patch:
        patch.setattr(Task, "summarize_predictions", lambda *a: calls.append(a) or summarize(*a))
        run_search(X, y, unknown_rate=0, **options)
    return calls[-1][1]


@pytest.mark.parametrize(
    "options", [{}, {"model": "lasso", "max_inputs": 3}], ids=["auto", "lasso"]
)
@pytest.mark.parametrize(
    ("row_count", "fold_count", "fold"),
    [(75, 2, 0), (75, 3, 2), (75, 5, 1), (240, 5, 4), (240, 7, 5)],
)
def test_scored_predictions_are_independent_of_their_labels(
    monkeypatch, row_count, fold_count, fold, options
):
    """The fold's new labels favour another preprocessor, and would eliminate the best one."""
    rng = np.random.default_rng(0)
    X = np.exp(rng.normal(size=(row_count, 6)))
    y = np.log(X[:, 0]) + 0.3 * rng.normal(size=row_count)
    is_held_out = np.arange(row_count) % fold_count == fold
    changed_y = np.where(is_held_out, -np.minimum(X[:, 1], 3), y)
    folds = make_interleaved_folds(row_count, fold_count)
    before, after = (
        predict_out_of_fold(monkeypatch, X, labels, folds=folds, **options)
        for labels in (y, changed_y)
    )
    assert before[is_held_out] == pytest.approx(after[is_held_out], abs=1e-9)
    assert before[~is_held_out] != pytest.approx(after[~is_held_out], abs=1e-3)


def test_scored_predictions_of_windows_are_independent_of_their_labels(monkeypatch):
    """300 windows of 5 subjects, each a fold. The first subject's labels are then reversed."""
    rng = np.random.default_rng(0)
    y, subjects = np.repeat(rng.normal(size=300), 8), np.arange(2400) // 480
    X = rng.normal(size=(2400, 2)) + y[:, None] * [1, 0]
    before, after = (
        predict_out_of_fold(monkeypatch, X, labels, groups=subjects, folds=5, window=8, hop=8)
        for labels in (y, np.where(subjects == 0, -y, y))
    )
    assert before[:60] == pytest.approx(after[:60], abs=1e-9)
    assert before[60:] != pytest.approx(after[60:], abs=1e-3)


@pytest.mark.parametrize("fold_count", [2, 3, 4, 5, 6, 11])
@pytest.mark.parametrize("row_count", [66, 660])
def test_inner_splits_exclude_their_fold_and_keep_groups_together(row_count, fold_count):
    groups, rng = np.arange(row_count) % 33, np.random.default_rng(0)
    X, y = rng.normal(size=(row_count, 2)), rng.normal(size=row_count)
    problem = build_problem(X, y, parse_options(groups=groups, folds=fold_count), str)
    plan = SplitPlan(problem.training_set, problem.folds, 0)
    for (train, _), splits in zip(problem.folds, plan.inner, strict=True):
        assert splits
        for split in splits:
            assert np.isin(split.train, train).all() and np.isin(split.test, train).any()
            assert not np.isin(groups[split.test], groups[split.train]).any()
    assert set(np.concatenate([split.test for split in plan.screening])) == set(range(row_count))


def test_folds_with_disjoint_training_rows_are_nested_by_holdouts():
    X = np.random.default_rng(0).normal(size=(300, 4))
    blocks = np.arange(300).reshape(5, 60)
    folds = [(blocks[index - 1], blocks[index]) for index in range(5)]
    network = run_search(X, X[:, 0], model="lasso", max_inputs=2, folds=folds)
    assert network.training["validation"]["score"] < 0.01


def test_a_slow_family_is_fitted_on_one_clipping_variant():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = X[:, 0] + 0.1 * rng.normal(size=300)
    X[:10, 0] = 500
    problem, calls = build_problem(X, y, parse_options(random_state=0), str), []

    def fit_slowly(task, preprocessing, seed):
        calls.append(task)
        return fit_path(fit_ridge, (), None, task, preprocessing, seed)

    families = [
        ModelFamily("fast", partial(fit_path, fit_ridge, (), None), is_fast=True),
        ModelFamily("slow", fit_slowly, is_slow=True),
    ]
    transforms = list(map(TransformConfig, problem.preprocessors))
    validator = CrossValidator(create_task(problem.training_set), 0, Progress())
    plan = SplitPlan(problem.training_set, problem.folds, 0)
    finalists, *_ = run_successive_halving(validator, plan, transforms, families, Budget())
    configurations = {
        (item.pipeline.family.name, item.pipeline.transform.preprocessor.name)
        for item in finalists.candidates
    }
    assert configurations == {("fast", "clipping"), ("slow", "clipping")}
    assert len(calls) == 9  # Three inner splits, five folds and all rows.


@pytest.mark.parametrize(("row_count", "expected_count"), [(100, 2), (300, 1)])
def test_few_rows_compare_tied_transforms_on_the_folds(row_count, expected_count):
    """The response is linear in the one column that the logarithm leaves unchanged."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=row_count), rng.lognormal(0, 0.7, (row_count, 2))]
    y = X[:, 0] + rng.normal(size=row_count)
    search = prepare_search(X, y, parse_options(model="ridge", random_state=0), str)
    finalists, *_ = run_successive_halving(
        search.validator, search.plan, search.transforms, search.families, Budget()
    )
    assert len({item.pipeline.transform for item in finalists.candidates}) == expected_count


def test_a_linear_model_wins_a_tie():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 6))
    network = run_search(X, X[:, :3].sum(axis=1) + rng.normal(size=300) > 0)
    assert len(network.layers) == 1


def test_groups_prevent_leakage_between_replicates():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 5)
    X, y = rng.normal(size=(40, 60))[groups] + rng.normal(0, 0.05, (200, 60)), groups % 2
    leaky, grouped = (run_search(X, y, g, model="ridge", alpha=1, folds=5) for g in (None, groups))
    assert leaky.training["validation"]["score"] > 0.99
    assert grouped.training["validation"]["score"] < 0.75


def test_clustered_regression_selects_the_clusterwise_model():
    X, y, _ = simulate_clusters(n_rows=260, n_features=100, seed=0)
    order = np.random.default_rng(0).permutation(260)
    train, test = order[:110], order[110:]
    network = run_search(X[train], y[train])
    assert network.training["model"] == "cw-spls"
    assert np.sqrt(np.median((network.predict(X[test]) - y[test]) ** 2)) < 1.5
    assert network.head.rmse[0] > 0.9  # out of fold, so not under the noise


def test_a_skewed_response_is_never_predicted_negative_and_keeps_its_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 4))
    y = 50 * np.exp(X[:, 0] + rng.normal(0, 0.1, 100))
    logged, plain = (run_search(X, y, model="ridge", log_response=log) for log in (None, False))
    assert plain.predict(X).min() < 0 < logged.predict(X).min()
    assert logged.predict(X) == pytest.approx(y, rel=0.4)
    assert 2 < logged.training["validation"]["score"] == pytest.approx(logged.head.rmse[0])


def test_preprocessor_is_cross_validated_unless_hyperparameters_are_set():
    rng = np.random.default_rng(0)
    concentrations = np.exp(rng.normal(size=(100, 6)))
    y = np.log(concentrations) @ np.arange(6)
    chosen, fixed = (
        run_search(concentrations, y, model="ridge"),
        run_search(concentrations, y, model="ridge", alpha=1),
    )
    assert "logarithm" in chosen.training["transform"] and "transform" not in fixed.training
    assert chosen.predict(concentrations) == pytest.approx(y, abs=0.3)
    published = sd.LinearRegressor("l2", 1).fit(concentrations, y)
    assert fixed.predict(concentrations) == pytest.approx(published.predict(concentrations))


def test_missing_values_constants_and_a_class_that_a_fold_lacks(wine):
    X, y = wine[0].assign(flat=1.0, empty=np.nan), wine[1].map({0: "a", 1: "b", 2: "c"})
    X.iloc[::7, 6], y.iloc[0] = np.nan, "lone"
    network = run_search(X, y, model="lasso", max_inputs=14, class_weight="balanced")
    assert network.outputs == ["a", "b", "c", "lone"]
    assert not {"flat", "empty"} & set(network.inputs)
    assert set(network.inputs + network.training["removed_inputs"]) == set(X)
    assert network.training["validation"]["metric"] == "balanced accuracy"
    assert network.training["validation"]["other_scores"]["accuracy"] > 0.8


def test_a_fold_that_trains_on_one_class_predicts_it():
    X, y = np.arange(12.0)[:, None], np.array(list("aabbbbbbbbbb"))
    folds = [(np.arange(6, 12), np.arange(6)), (np.arange(6), np.arange(6, 12))]
    assert run_search(X, y, folds=folds).training["validation"]["recall"] == {"a": 0, "b": 1}


def test_a_table_without_information_gives_a_constant():
    network = run_search(np.ones((12, 2)), pd.Series(np.linspace(0, 1, 12), name="dose"))
    assert (network.inputs, network.outputs) == ([], ["dose"])
    assert network.predict(np.ones((1, 2))) == pytest.approx(0.5, abs=0.02)


def test_integer_ages_are_a_regression():
    ages = 40 + np.arange(120) % 22
    assert not run_search(ages[:, None] + np.eye(120, 2), ages, model="ridge").head.class_count


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_inputs": 0}, "max_inputs must be a positive integer"),
        ({"max_flash": "4k"}, "max_flash must be a positive integer"),
        ({"core": "m7"}, "unknown core"),
        ({"core": "m4", "chip": "samd21"}, "has the core m0plus"),
        ({"entry": "stream"}, "no entry point"),
        ({"model": "forest"}, "model.* must be one of"),
        ({"model": "cw-spls"}, "does not apply to a classification"),
        ({"y": ["a"] * 6}, "only one class"),
        ({"y": ["a", "b"]}, "X has 6 rows, but y has 2"),
        ({"y": [1.5, np.nan] * 3}, "y has missing values"),
        ({"task": "regression"}, "responses must be numbers"),
        ({"folds": [([0], [1]), ([1], [0])]}, "hold out each row once"),
        ({"folds": [(range(6), range(3)), (range(3), range(3, 6))]}, "trains on a row"),
        ({"groups": [1, 2]}, "one value for each row"),
        ({"X": [["high"]] * 6}, "X must hold numbers"),
        ({"X": [[0, np.inf]] * 6}, "'x1' holds an infinity"),
        ({"log_response": True}, "all positive"),
        ({"hop": 2}, "hop.2 needs .*window"),
        ({"rate": -5}, "rate must be a positive number .* not -5"),
        ({"rate": 50}, "rate.50 needs .*window"),
        ({"folds": 2.5}, "folds must be an integer or a list .* not 2.5"),
        ({"max_flsh": 100}, "unknown keyword argument 'max_flsh'; did you mean 'max_flash'"),
        ({"model": "elm", "unit": None}, "unknown keyword argument 'unit'; did you mean 'units'"),
        ({"positive": "c"}, "no class 'c'"),
    ],
)
def test_invalid_argument_raises_input_error(change, message):
    with pytest.raises(sd.InputError, match=message):
        sd.search(**({"X": np.eye(6), "y": ["a", "b"] * 3} | change))
