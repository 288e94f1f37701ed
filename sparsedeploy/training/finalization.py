"""The last stage of training: from a selection and its out-of-fold predictions to a saved model.

It adds the head's fitted parameters, the score, the novelty detector and the fixed-point form.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sparsedeploy.errors import ToleranceError
from sparsedeploy.estimators.blocks import compute_block_importance
from sparsedeploy.fixed.calibrate import calibrate
from sparsedeploy.network.adaptation import add_spare_classes
from sparsedeploy.network.model import Network
from sparsedeploy.network.postprocessing import MajorityVote
from sparsedeploy.network.training import Training, Validation
from sparsedeploy.training.adaptation import record_adaptation
from sparsedeploy.training.fold_models import FoldModels
from sparsedeploy.training.novelty.fitting import add_novelty_detector
from sparsedeploy.training.options import TrainingOptions
from sparsedeploy.training.problem import TrainingProblem
from sparsedeploy.training.resampling import record_resampling
from sparsedeploy.training.search.cross_validation import CrossValidator, Ensemble, merge_ensemble
from sparsedeploy.training.search.splits import FULL_DATA, Split


@dataclass(frozen=True, eq=False)
class ModelFinalizer:
    problem: TrainingProblem
    validator: CrossValidator
    outer_splits: Sequence[Split]
    options: TrainingOptions

    def __call__(self, ensemble: Ensemble, by_fold: Sequence[Ensemble]) -> Iterator[Network]:
        """Yield the model with its default novelty detector, and then with the smallest.

        `by_fold` are the ensembles that were selected without each fold, which give the score.
        """
        training_set, options = self.problem.training_set, self.options
        network = self._describe_ensemble(self._fit_and_score(ensemble, by_fold), ensemble)
        network = add_spare_classes(network, options.adaptation.spare_classes)
        X, unknown_rate = training_set.select_inputs(network), options.novelty.unknown_rate
        for is_minimal in (False, True) if unknown_rate else (False,):
            variant = add_novelty_detector(
                network,
                X,
                training_set.y_true,
                self.problem.folds,
                unknown_rate,
                groups=training_set.groups,
                is_minimal=is_minimal,
            )
            try:
                yield calibrate(variant, X)
            except ToleranceError as error:
                if options.model == "auto" or options.budget.needs_compiler:
                    raise
                self.validator.progress(f"Note: this model cannot be exported as C: {error}")
                yield variant

    def _fit_and_score(self, ensemble: Ensemble, by_fold: Sequence[Ensemble]) -> Network:
        """Return the network with its head fitted and its cross-validated score."""
        problem, task = self.problem, self.validator.task
        refitted = nested = self._build_fold_models([ensemble] * len(problem.folds))
        if any(set(other) != set(ensemble) for other in by_fold):
            nested = self._build_fold_models(by_fold)
        network = self.validator.build_network(ensemble)
        network = task.fit_head(network, refitted, nested, self.options.threshold)
        network = record_adaptation(network, task, nested)
        network = self.options.intervals.add_interval(network, nested)
        if (window_count := self.options.windows.smooth) > 1:
            network = replace(network, postprocessor=MajorityVote(window_count))

        head, decision_inputs = network.head, nested.predictions
        if head.threshold is not None and head.positive is not None:
            decision_inputs = nested.align_probabilities(network, head.positive)
        validation = task.summarize_predictions(
            nested.predictions, problem.folds, head, decision_inputs
        )
        other_scores = validation["other_scores"] | problem.score_sequence(decision_inputs, network)
        validation |= Validation(split=problem.split_description, other_scores=other_scores)
        training = network.training | Training(validation=validation)
        network = replace(network, training=_update_cluster_table(training))
        return problem.event_tuner(network, refitted, nested) if problem.event_tuner else network

    def _describe_ensemble(self, network: Network, ensemble: Ensemble) -> Network:
        """Record the settings, the preprocessing and the stability of the selected inputs."""
        training_set, member = self.problem.training_set, ensemble[0]
        refits = [
            self.validator.build_network(ensemble, split)
            for split in member.fits
            if split is not FULL_DATA
            and not split.parent
            and all(split in other.fits for other in ensemble)
        ]
        network = record_resampling(network, training_set.X, refits, training_set.names)
        training = network.training | Training(
            settings=network.training.get("settings", {}) | self.options.budget.settings,
            n_samples=len(training_set.X),
        )
        if name := member.pipeline.transform.preprocessor.name:
            training["transform"] = name
        preprocessing = member.fits[FULL_DATA].preprocessing
        if assumptions := [*training.get("assumptions", []), *preprocessing.assumptions]:
            training["assumptions"] = assumptions
        if preprocessing.blocks:
            model, design = merge_ensemble(ensemble), preprocessing(training_set.X)
            training["blocks"] = compute_block_importance(model, design, preprocessing.blocks)
        return replace(network, training=training)

    def _build_fold_models(self, ensembles: Sequence[Ensemble]) -> FoldModels:
        networks = list(
            map(self.validator.build_network, ensembles, self.outer_splits, strict=True)
        )
        return FoldModels(self.problem.training_set, self.problem.folds, networks)


def _update_cluster_table(training: Training) -> Training:
    """Give the selected cluster count the outer score, which is not biased by its selection."""
    if not (table := training.get("clusters", {}).get("table")):
        return training
    validation, cluster_count = training["validation"], training["settings"]["n_clusters"]
    standard_error = validation.get("spread", 0.0) / validation["folds"] ** 0.5
    table = [
        row | {"cv_rmse": validation["score"], "cv_error": standard_error}
        if row["n_clusters"] == cluster_count
        else row
        for row in table
    ]
    return training | {"clusters": training["clusters"] | {"table": table}}
