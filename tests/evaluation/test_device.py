"""The device scores of `evaluate`, against the return values of the compiled C."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from deployed import make_stream_network, make_table_network
from support import require_program, run_cli

import sparsedeploy as sd

TABLE_PROGRAM = """
    float raw[MODEL_N_INPUTS], out[MODEL_N_OUTPUTS];
    while (fread(raw, sizeof raw, 1, stdin)) printf("%d ", model_predict_float(raw, out));
"""
STREAM_PROGRAM = """
    model_stream stream;
    int16_t frame[4];
    int32_t scores[MODEL_N_OUTPUTS];
    model_stream_init(&stream);
    while (fread(frame, sizeof frame, 1, stdin)) {
        const int result = model_stream_push(&stream, frame, 1, scores);
        if (result != MODEL_NOT_READY) printf("%d ", result);
    }
"""


def run_export(network, directory, body, inputs):
    """Compile the default export with this body of `main`, and run it once for each input."""
    source, main = sd.export(network, "c", directory, "model"), directory / "main.c"
    main.write_text(f'#include <stdio.h>\n#include "model.h"\nint main(void) {{{body}}}')
    program = directory / "main"
    subprocess.run(
        [require_program("gcc"), f"-I{source.parent}", main, source, "-o", program], check=True
    )
    outputs = [subprocess.check_output([program], input=array.tobytes()) for array in inputs]
    return np.array(b"".join(outputs).split(), dtype=int)


def assert_device_scores(evaluation, y_true, returned, positive):
    class_count = len(evaluation.classes)
    expected = np.zeros((class_count, class_count + 1), int)
    np.add.at(expected, (y_true, np.where(returned < 0, class_count, returned)), 1)
    assert 0.05 < (returned < 0).mean() < 0.95
    assert evaluation.device_confusion == expected.tolist()
    assert evaluation.flagged["device_status"].value == pytest.approx((returned < 0).mean())
    assert evaluation.scores["device_accuracy"].value == pytest.approx((returned == y_true).mean())
    sensitivity = (returned[y_true == positive] == positive).mean()
    assert evaluation.scores["device_sensitivity"].value == pytest.approx(sensitivity)


def test_table_scores_match_predict_float(tmp_path):
    network, X = make_table_network(n_classes=2, positive=0, threshold=0.2)
    X[:20, 0], X[20:40, 1], X[40:60, :4] = np.nan, 1e6, 0  # missing, out of range and unknown
    y = network.predict(X)
    evaluation = sd.evaluate(network, X, y)
    returned = run_export(network, tmp_path, TABLE_PROGRAM, [X.astype(np.float32)])
    assert_device_scores(evaluation, 1 * (y == network.outputs[1]), returned, positive=0)
    assert evaluation.scores["accuracy"].value == 1 > evaluation.scores["device_accuracy"].value


def test_stream_scores_match_stream_push(capsys, tmp_path):
    network, recordings = make_stream_network(smooth=3, positive=1)
    recordings[2] *= 3
    codes = np.repeat([0, 1, 2], len(recordings[0]))
    samples, y = np.concatenate(recordings), np.array(network.outputs)[codes]
    evaluation = sd.evaluate(network, samples, y, recordings=codes)
    counts = [np.rint(100 * recording).astype(np.int16) for recording in recordings]
    returned = run_export(network, tmp_path, STREAM_PROGRAM, counts)
    assert_device_scores(evaluation, np.repeat([0, 1, 2], len(returned) // 3), returned, positive=1)

    sd.save(network, tmp_path / "model.json")
    frame = pd.DataFrame(samples, columns=network.windows.channels).assign(state=y, trial=codes)
    frame.to_csv(tmp_path / "test.csv", index=False)
    arguments = tmp_path / "model.json", "--data", tmp_path / "test.csv", "--recording", "trial"
    matrix = run_cli(capsys, "evaluate", *arguments)[1].split("of the C export:\n")[1].splitlines()
    assert matrix[0].endswith("(status)")
    assert [list(map(int, row.split()[1:])) for row in matrix[1:4]] == evaluation.device_confusion


def test_unused_inputs_of_an_uncompacted_network_are_dropped():
    X = np.random.default_rng(0).normal(size=(200, 12))
    network = sd.LinearClassifier("l1", 0.1).fit(X, X[:, 7] > 0).to_network()
    evaluation = sd.evaluate(network, X, X[:, 7] > 0)
    assert len(sd.compact(network).inputs) < len(network.inputs)
    assert evaluation.scores["device_accuracy"].value > 0.95
