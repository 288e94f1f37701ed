"""Small files that stand for the reader's own, for the manual's `bash` blocks."""

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import sparsedeploy as sd
from sparsedeploy.datasets.counts import simulate_counts
from sparsedeploy.datasets.spectra import simulate_spectra

CHANNELS = ["ax", "ay", "az"]


def write_input_files(directory):
    counts, samples = simulate_counts(40)
    counts = counts[:30]
    counts.to_csv(directory / "counts.tsv", sep="\t", index=False)
    counts.to_csv(directory / "genes.csv", index=False)
    samples.to_csv(directory / "samples.csv", index=False)
    crp = np.random.default_rng(0).normal(5, 1, len(samples)).round(2)
    samples.assign(crp=crp).to_csv(directory / "clinic.csv", index=False)

    motion = sd.simulate_motion(n_subjects=3)
    motion = motion[motion["activity"].isin(motion["activity"].unique()[:2])]
    for (subject, activity), recording in motion.groupby(["subject", "activity"]):
        path = directory / "logs" / activity / f"{subject}_1.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        recording[CHANNELS][:50].to_csv(path, index=False)
    session = motion.assign(time=np.arange(len(motion)) / 50)
    for name in ("session.csv", "new.csv"):
        session[["time", *CHANNELS]].to_csv(directory / name, index=False)
    runs = session.groupby("recording").agg(
        start=("time", "min"), end=("time", "max"), label=("activity", "first")
    )
    runs.to_csv(directory / "labels.txt", sep="\t", header=False, index=False)


def write_onnx_files(directory):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=CHANNELS)
    y = np.where(X["ax"] > 0, "walk", "rest")
    graph = to_onnx(LogisticRegression().fit(X.to_numpy(), y), X.to_numpy(np.float32))
    (directory / "network.onnx").write_bytes(graph.SerializeToString())
    X.assign(activity=y).to_csv(directory / "training.csv", index=False)


def write_transfer_files(directory):
    table = simulate_spectra(60)
    X = table.drop(columns=["sample", "fat"])
    sd.save(sd.search(X[10:], table["fat"][10:], model="ridge"), directory / "fat.json")
    X[:10].to_csv(directory / "standards_old.csv", index=False)
    (1.02 * X[:10] + 0.05).to_csv(directory / "standards_new.csv", index=False)


WRITERS = {
    "docs/input-files": write_input_files,
    "docs/importing": write_onnx_files,
    "docs/transfer": write_transfer_files,
}
