"""Training a periodic model: cross-validation, the budget, and the comparison in `auto`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sparsedeploy.arrays import Array
from sparsedeploy.errors import BudgetError, InputError, require
from sparsedeploy.estimators.periodic import RateFitter, RateModel, select_model
from sparsedeploy.fixed.calibrate import calibrate
from sparsedeploy.network.heads import RegressionHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.novelty import NoveltyDetector
from sparsedeploy.network.preprocessing import rate_features as rates
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.network.training import Training, Validation
from sparsedeploy.training.confidence import ConfidenceCalibrator
from sparsedeploy.training.conformal import fit_interval
from sparsedeploy.training.model_kinds import PERIODIC
from sparsedeploy.training.options import TrainingOptions
from sparsedeploy.training.problem import TrainingProblem
from sparsedeploy.training.tasks import create_task


class NoRateError(InputError):
    """No frequency in the channels is proportional to the response."""


def find_conflict(problem: TrainingProblem, options: TrainingOptions) -> str | None:
    """Return the requirement of a periodic model that the problem does not meet, if any."""
    training_set = problem.training_set
    requirements = {
        "--window": problem.windowed,
        "one numeric response": not training_set.classes and training_set.y_true[0].size == 1,
        "the response itself, not --log-response": not options.preprocessing.log_response,
        "separate axes, not --any-orientation": not options.windows.any_orientation,
        f"no {', '.join(options.hyperparameters)}": not options.hyperparameters,
    }
    return next((text for text, is_met in requirements.items() if not is_met), None)


@dataclass(frozen=True, eq=False)
class PeriodicSearch:
    """Selects the periodic model, or that which `alternative` returns if its MAE is lower.

    The RMSE would not do: it is dominated by a rate's rare errors of a whole octave.
    """

    problem: TrainingProblem
    progress: Callable[[str], None]
    alternative: Callable[[TrainingOptions], Network] | None = None

    def select_network(self, options: TrainingOptions) -> Network:
        conflict = find_conflict(self.problem, options)
        require(not conflict, f"--model={PERIODIC} needs {conflict}")
        networks, errors = [], []
        for select in filter(None, (self._train_network, self.alternative)):
            try:
                networks.append(select(options))
            except (NoRateError, BudgetError) as error:
                errors.append(error)
        if not networks:
            raise errors[-1]
        return min(
            networks, key=lambda network: network.training["validation"]["other_scores"]["MAE"]
        )

    def _train_network(self, options: TrainingOptions) -> Network:
        problem, budget = self.problem, options.budget
        windowed, X, y = problem.windowed, problem.training_set.X, problem.training_set.y_true[:, 0]
        assert windowed
        fitter = RateFitter(windowed.windows, X, y, windowed.recordings, windowed.step)
        max_channels = budget.inputs or len(windowed.windows.channels)

        def fit_models(rows: Array) -> list[RateModel]:
            models = fitter.fit_models(np.sort(rows))
            return [model for model in models if len(model.feature.channels) <= max_channels]

        if not (models := fit_models(np.arange(len(y)))):
            raise NoRateError(
                f"--model={PERIODIC} found no frequency that is proportional to the "
                f"response; it needs a positive response that varies, and a --window (now "
                f"{windowed.windows.window:,} samples) of several cycles"
            )
        fold_models = [fit_models(train) for train, _ in problem.folds]
        calibrator, max_work = ConfidenceCalibrator(fitter, options.novelty.unknown_rate), np.inf
        while True:
            model, *by_fold = (_select_within(item, max_work) for item in (models, *fold_models))
            assert model
            network = self._build_network(calibrator, model, by_fold, options)
            if not budget.needs_compiler:
                return network
            usage = budget.measure_usage(network, self.progress)
            if (utilization := budget.compute_utilization(usage)) <= 1:
                return network
            if model.work == models[0].work:
                raise BudgetError(budget.describe_excess(usage, f"{PERIODIC} model"))
            max_work = model.work / utilization  # No cost falls faster than the work does.

    def _predict_folds(
        self, calibrator: ConfidenceCalibrator, by_fold: list[RateModel | None]
    ) -> tuple[Array, Array]:
        """Return the out-of-fold responses, and the mask of those that are unknown.

        A fold that found no rate predicts its training mean.
        """
        fitter = calibrator.fitter
        predictions, is_unknown = np.empty(len(fitter.y)), np.zeros(len(fitter.y), bool)
        for (train, test), model in zip(self.problem.folds, by_fold, strict=True):
            rows, predictions[test] = np.sort(test), fitter.y[train].mean()
            if model:
                if calibrator.unknown_rate:
                    is_unknown[rows] = calibrator.fit_feature(model, train)[1][rows]
                predictions[rows] = fitter.predict_rows(model, rows, is_unknown[rows])
                low, high = model.scale * model.feature.interior
                is_unknown[rows] |= (predictions[rows] < low) | (predictions[rows] > high)
        return predictions[:, None], is_unknown

    def _build_network(
        self,
        calibrator: ConfidenceCalibrator,
        model: RateModel,
        by_fold: list[RateModel | None],
        options: TrainingOptions,
    ) -> Network:
        problem, fitter, unknown_rate = self.problem, calibrator.fitter, calibrator.unknown_rate
        task, feature = create_task(problem.training_set), model.feature
        predictions, is_unknown = self._predict_folds(calibrator, by_fold)
        confidence, _ = calibrator.fit_feature(model, np.arange(len(predictions)))
        windows = replace(fitter.windows, units=(feature, confidence))
        # The ranges are the features' bounds, so that no window is out of range.
        bounds = np.array([feature.bounds, confidence.bounds], float).T
        features = replace(Features.from_data(bounds), names=windows.unit_names)
        weights = model.scale * features.scale[:, None] * [[1], [0]]
        validation = task.summarize_predictions(predictions, problem.folds)
        validation["other_scores"]["MAE"] = float(np.abs(predictions[:, 0] - fitter.y).mean())
        self.progress(f"  {PERIODIC}: MAE {validation['other_scores']['MAE']:.4g}")
        assert isinstance(task.head, RegressionHead)
        training = Training(
            model=PERIODIC,
            settings=options.budget.settings,
            assumptions=_describe_unit(model, fitter, task.head.outputs[0]),
            n_samples=len(predictions),
            validation=validation | Validation(split=problem.split_description),
        )
        head = replace(task.head, rmse=np.array([validation["score"]]))
        if coverage := options.intervals.coverage:
            y_true, groups = fitter.y[:, None], problem.training_set.groups
            head = replace(head, interval=fit_interval(y_true, predictions, coverage, groups))
        detector = None
        if unknown_rate:
            detector = _build_detector(features, feature.interior)
            training["guard"] = {"rate": unknown_rate, "held_out_rate": float(is_unknown.mean())}
        layers = (Dense(weights, model.scale * features.center[:1]),)
        network = Network((windows, features), layers, head, training, detector, model.tracker)
        return calibrate(network, fitter.X)


def _select_within(models: list[RateModel], max_work: float) -> RateModel | None:
    """Select among the `models` within `max_work`, or else take the first, which has the least."""
    feasible = [model for model in models if model.work <= max_work] or models[:1]
    return select_model(feasible) if feasible else None


def _build_detector(features: Features, interior: Array) -> NoveltyDetector:
    """Bound the frequency. The one residual is below -1 exactly if the confidence is too low."""
    radius = rates.MAX_CONFIDENCE - rates.CONFIDENCE_THRESHOLD + 0.5
    weight, bias = features.scale[1] / radius, (features.center[1] - rates.MAX_CONFIDENCE) / radius
    weights, biases = np.array([[[weight]]]), np.array([[bias]])
    low, high = (interior[:, None] - features.center[0]) / features.scale[0]
    return NoveltyDetector(np.array([[1]]), weights, biases, np.ones(1), np.array([0]), low, high)


def _describe_unit(model: RateModel, fitter: RateFitter, response: str) -> list[str]:
    windows, feature = fitter.windows, model.feature
    frequency = feature.spectrum.get_frequency(1 / rates.BIN_SCALE, windows.hop) * (
        windows.rate or 1
    )
    low, high = model.scale * feature.interior
    return [
        f"{response} is {model.scale / frequency:.4g} times a frequency in "
        f"{'hertz' if windows.rate else 'cycles per sample'}",
        f"{response} is from {low:.4g} to {high:.4g}; the model reports no other value",
    ]
