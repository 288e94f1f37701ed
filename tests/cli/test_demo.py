"""`sparsedeploy demo`, from nothing to verified exports."""

import pandas as pd
from sklearn.metrics import adjusted_rand_score
from support import ROOT, run_cli

import sparsedeploy as sd
from sparsedeploy.cli.demo import JOBS
from sparsedeploy.datasets.clusters import simulate_clusters


def test_the_demo_trains_exports_and_verifies_its_models(capsys, tmp_path):
    status, out, err = run_cli(capsys, "demo", "-o", tmp_path)
    assert status == 0, err
    assert out.count("integer simulator") == out.count("onnxruntime") == 3
    for name in JOBS:
        for path in (f"src/{name}.c", f"src/{name}.h", f"{name}.onnx"):
            assert (tmp_path / name / path).is_file()
        # Weights differ a little between processors, and scores less.
        new, old = (
            sd.load(directory / f"{name}.json") for directory in (tmp_path, ROOT / "generated")
        )
        ratio = new.training["validation"]["score"] / old.training["validation"]["score"]
        assert abs(ratio - 1) < 0.05, "run `make generated`"

    test_table = pd.read_csv(tmp_path / "motion_test.csv")
    motion = sd.load(tmp_path / "motion.json")
    evaluation = sd.evaluate(
        motion, test_table, test_table["activity"], recordings=test_table["recording"]
    )
    assert evaluation.scores["accuracy"].value > 0.85
    elm = sd.load(tmp_path / "breast_cancer.json")
    assert elm.training["validation"]["score"] > 0.98
    assert elm.counts["units"] < 250 / 3
    X, _, clusters = simulate_clusters(seed=1)
    predicted_clusters = sd.load(tmp_path / "simulation.json").predict_cluster(X)
    assert adjusted_rand_score(clusters, predicted_clusters) > 0.9


def test_the_demo_replaces_only_unedited_tables(capsys, tmp_path):
    for _ in range(2):
        assert run_cli(capsys, "demo", "--tables", "-o", tmp_path)[0] == 0
    (tmp_path / "spectra.csv").write_text("mine")
    status, _, err = run_cli(capsys, "demo", "--tables", "-o", tmp_path)
    assert (status, (tmp_path / "spectra.csv").read_text()) == (2, "mine")
    assert "spectra.csv exists" in err
