"""How long `sparsedeploy train` takes with its defaults, start-up and reading included.

python benchmarks/training.py [--jobs N] [--command PATH] [TABLE ...]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import get_shared_path, print_table

import sparsedeploy as sd
from sparsedeploy.network.summary import describe_score

# Each table's files, and the arguments of `read_table`.
TABLES = {
    "mice": ("data/mice_protein.csv", {"label": "Genotype", "features": "*_N"}),
    "mice-8": ("data/mice_protein.csv", {"label": "class", "features": "*_N"}),
    "srbct": ("data/srbct.csv.gz", {"label": "target"}),
    "prostate": ("data/prostate.csv.gz", {"label": "target"}),
    "wisdm": ("data/wisdm.csv.gz", {"label": "class", "group": "user"}),
    "myo": ("data/myo_emg.csv.gz", {"label": "gesture", "group": "subject"}),
    "liver": ("data/liver_genes.csv.gz data/liver_clinic.csv", {"label": "ALT.IU.L."}),
    "corn": ("data/corn_m5.csv", {"label": ["moisture", "oil", "protein", "starch"]}),
    "cassava": ("data/cassava_nir.csv.gz", {"label": "pigment", "group": "year"}),
    "tone": ("data/tone.csv", {"label": "tuned"}),
    "ovarian": ("wild/GSE19161_series_matrix.txt.gz", {"label": "event indicator"}),
    "mirna": ("wild/miGCM_expressed.gct wild/miGCM_218.mal.slice.cls", {}),
    "oaks": ("wild/oaks_counts.tsv wild/oaks_metadata.tsv", {"label": "tree"}),
    "coral": ("wild/coral_ASVs_counts.tsv wild/coral_Metadata.txt", {"label": "Heat Stress"}),
    "sonar": ("wild/conn-bench-sonar-mines-rocks.arff", {"label": "clase"}),
    "gestures": ("wild/punch.csv+wild/flex.csv", {}),
    "air": ("wild/AirQualityUCI.csv", {"label": "C6H6(GT)", "drop": "*(GT)", "missing": "-200"}),
    "gastric": ("wild/GastricCancer_NMR.xlsx", {"sheet": "Data", "label": "Class"}),
}


def get_reader_arguments(name):
    """The data files, joined by +, may be followed by a sample sheet."""
    files, options = TABLES[name]
    data, *sheet = files.split()
    return list(map(get_shared_path, data.split("+"))), options | dict(
        zip(["samples"], map(get_shared_path, sheet), strict=False)
    )


def read_benchmark_table(name):
    files, options = get_reader_arguments(name)
    return sd.read_table(files, **options)


def time_training(name, program, extra, output_directory):
    files, options = get_reader_arguments(name)
    model = Path(output_directory, f"{name}.json")
    command = [program, "train", *files, "-o", model, *extra]
    for option, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            command += [f"--{option}", value]
    start, cpu = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, check=True, stdout=sys.stderr)
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - cpu
    network = sd.load(model)
    inputs = f"{len(network.inputs)} of {network.training['before']['inputs']}"
    kind, rows = network.training["model"], network.training["n_samples"]
    return name, rows, kind, inputs, describe_score(network), f"{seconds:.1f}", f"{cpu:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=TABLES)
    parser.add_argument("--jobs")
    parser.add_argument("--command", default=Path(sys.executable).with_name("sparsedeploy"))
    arguments = parser.parse_args()
    extra = ["--jobs", arguments.jobs] if arguments.jobs else []
    header = ["table", "rows", "chosen", "inputs", "cross-validated", "seconds", "CPU seconds"]
    with TemporaryDirectory() as output_directory:
        print_table(
            header,
            (
                time_training(name, arguments.command, extra, output_directory)
                for name in arguments.tables
            ),
        )
