"""Cycles and bytes of the generated C: against CMSIS-NN on each chip, and in each kind of build."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import ROOT, get_shared_path, load_mice, load_table, print_table
from peer_meter import run_meter

import sparsedeploy as sd
from sparsedeploy.backends.cores import CHIPS, DEFAULT_CORES
from sparsedeploy.datasets.clusters import simulate_clusters
from sparsedeploy.fixed.simulator import simulate_values
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features
from sparsedeploy.verification.cost import measure_export

sys.path.append(str(ROOT / "tests"))
from compiled import build_predict, export_c, time_predict

N_ROWS = 100  # The peers were recorded on 100 rows.
BUILDS = {
    "-O2": (["-O2"], None),
    "-Os": (["-Os"], None),
    "-Og": (["-Og"], None),
    "-O2 -flto, linked with -Os": (["-O2", "-flto"], ["-Os", "-flto"]),
    "-O2 -ffixed-r9": (["-O2", "-ffixed-r9"], None),
    "-O0": (["-O0"], None),
}


def load_peer_network(X):
    saved = json.loads(get_shared_path("peers/mice_elm.json").read_text())
    features = Features.from_data(X[saved["features"]].to_numpy(), saved["features"])
    beta = np.array(saved["beta"])
    return Network(
        (replace(features, center=saved["mean"], scale=saved["scale"]),),
        (
            Dense(saved["W"], saved["b"], "sigmoid"),
            Dense(np.c_[0 * beta, beta], [0, saved["beta0"]]),
        ),
        ClassificationHead("Genotype", tuple(saved["classes"])),
    )


def train_matching_network(X, y, units):
    """The paper's ELM from the first seed that leaves as many units as the peers' network has."""
    models = (sd.ELMClassifier(random_state=seed).fit(X, y) for seed in range(500))
    networks = (sd.compact(model.to_network()) for model in models)
    return next(network for network in networks if network.counts["units"] == units)


def build_dense_networks():
    X, y, _ = load_mice()
    peer_network = load_peer_network(X)
    rows = peer_network.features.select(X)
    trained_network = train_matching_network(X, y, peer_network.counts["units"])
    return rows, {
        "trained here": (sd.calibrate(trained_network, rows), {}),
        "the peers' own": (sd.calibrate(peer_network, rows), {}),
    }


def load_peer_costs():
    """Return CMSIS-NN's minimum cycles by core and chip, and its minimum flash by core."""
    peers = pd.read_csv(get_shared_path("peers/same_network.csv"))
    peers = peers[peers["peer"].str.startswith("cmsis")].groupby("core")
    chips = pd.read_csv(get_shared_path("peers/chips.csv")).query("chip != 'none'")
    cycles = {(core, None): minimum for core, minimum in peers["cycles"].min().items()}
    cycles |= {(row.core, row.chip): row.cmsis_nn_cycles for row in chips.itertuples()}
    return cycles, peers["flash"].min()


def compare_with_cmsis_nn(rows, networks, directory):
    peer_cycles, peer_flash = load_peer_costs()
    targets = [(core, None) for core in DEFAULT_CORES]
    targets += [(CHIPS[chip].core, chip) for chip in ("stm32l4", "nrf52", "samd21")]
    builds = [("default", {}, targets)]
    builds += [("`--chip`", {"chip": chip}, [(core, chip)]) for core, chip in targets if chip]
    builds += [("`--optimize size`", {"optimize": "size"}, targets[: len(DEFAULT_CORES)])]
    for index, (title, (network, tolerance_options)) in enumerate(networks.items()):
        lines = []
        for build, options, build_targets in builds[:1] if index else builds:
            export = export_c(network, directory, **options, **tolerance_options)
            x = export.network.encoder.encode(rows[:N_ROWS])[0]
            calls = [row.astype("<i2").tobytes() for row in x]
            for core, chip in build_targets:
                emulator, peer = build_predict(export, core), peer_cycles[core, chip]
                metered = run_meter(export, "predict", calls, core, chip).cycles
                cycles = (
                    f"{n:,.0f}" for n in (time_predict(emulator, export, x, chip), metered, peer)
                )
                flash = f"{emulator.flash:,}", f"{peer_flash[core]:,}"
                lines.append([build, chip or core, *cycles, f"{peer / metered:.2f}x", *flash])
        error = np.abs(simulate_values(export.network, rows) - network.predict_proba(rows)).max()
        bits = export.network.layers[0].weight_bits
        print(f"{title}: weights of {bits} bits, and a worst error of {error:.4f}\n")
        header = ["export", "on", "cycles", "by the peers' meter", "CMSIS-NN", "ratio"]
        print_table([*header, "flash, bytes", "CMSIS-NN's flash"], lines)


def compare_builds(rows, network, directory):
    export = export_c(network, directory)
    x = export.network.encoder.encode(rows[:N_ROWS])[0]
    columns = [(core, clang) for core in ("m0plus", "m4") for clang in (False, True)]
    cycles = [
        [
            time_predict(build_predict(export, core, *flags, clang), export, x)
            for core, clang in columns
        ]
        for flags in BUILDS.values()
    ]
    print_table(
        ["options", *(f"{core}, {'Clang' if clang else 'GCC'}" for core, clang in columns)],
        [
            [
                f"`{build}`",
                *(f"{n:,.0f} ({n / first:.2f}x)" for n, first in zip(row, cycles[0], strict=True)),
            ]
            for build, row in zip(BUILDS, cycles, strict=True)
        ],
    )


def compare_layers(directory):
    genes = load_table("liver_genes.csv.gz").drop(columns="rat")
    marker = load_table("liver_clinic.csv")["ALT.IU.L."]
    X, y, _ = simulate_clusters()
    models = {
        "sparse PLS, liver": sd.SparsePLS(eta=0.9).fit(genes, marker),
        "PLS, liver": sd.SparsePLS(eta=0).fit(genes, marker),
    } | {
        f"2 clusters, {gate} gate, {rule} rule": sd.ClusterwiseSparsePLS(
            n_clusters=2, gate=gate, rule=rule, random_state=0
        ).fit(X, y)
        for gate in ("plsda", "density")
        for rule in ("hard", "soft")
    }
    rows = []
    for title, model in models.items():
        export = export_c(model.to_network(), directory / str(len(rows)))
        costs = {
            core: measure_export(export, core, entries=["predict"]).max_cost
            for core in DEFAULT_CORES
        }
        cycles = [f"{cost.cycles:,}" for cost in costs.values()]
        rows.append(
            [title, f"{len(export.network.source.inputs):,}", *cycles, f"{costs['m4'].flash:,}"]
        )
    print_table(["model", "inputs", *DEFAULT_CORES, "m4 flash, bytes"], rows)


if __name__ == "__main__":
    mice, dense = build_dense_networks()
    with TemporaryDirectory() as scratch:
        compare_with_cmsis_nn(mice, dense, Path(scratch))
        compare_builds(mice, dense["trained here"][0], Path(scratch))
        compare_layers(Path(scratch))
