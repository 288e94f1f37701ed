"""The header, the manifest and the README, as firmware and its author use them."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from deployed import (
    SENTINEL,
    TABLES,
    WARNINGS,
    build_program,
    make_stream_network,
    make_table_network,
    run_program,
)
from networks import make_dense_network
from support import require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.backends.c.layout import build_enums, build_layout, describe_changes, hash_layout
from sparsedeploy.errors import CheckError
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.verification.toolchains import run_command


def format_floats(X):
    return ", ".join(f"{value:.9e}f" for value in np.ravel(X))


def wrap_main(body):
    return f'#include <math.h>\n#include <stdio.h>\n#include "model.h"\nint main(void) {{{body}}}'


def test_enums_and_status_macros(tmp_path):
    network, X = make_table_network()
    body = f"""
        float raw[] = {{{format_floats(np.median(X, axis=0))}}}, out[MODEL_N_OUTPUTS];
        printf("%d %d %d %d ", MODEL_INPUT_IL_1_BETA, MODEL_INPUT_CD4_PLUS, MODEL_INPUT_CD4_MINUS,
            MODEL_CLASS_RUN);
        raw[MODEL_INPUT_SITE] = MODEL_LEVEL_SITE_KOLN;
        const float tried[] = {{raw[1], {SENTINEL}f, 1e9f}};
        for (int k = 0; k < 3; k++) {{
            raw[1] = tried[k];
            const int r = model_predict_float(raw, out);
            printf("%d%d%d ", MODEL_IS_GAP(r), MODEL_IS_OUT_OF_RANGE(r), MODEL_IS_UNKNOWN(r));
        }}
        return MODEL_LEVEL_SITE_KOLN != 1 || MODEL_IS_GAP(1) || MODEL_IS_BAD_DECIMALS(-3);"""
    source = sd.export(network, "c", tmp_path, data=X)
    assert run_program(build_program(tmp_path, wrap_main(body), source)) == "0 1 2 2 000 100 011 "


def test_c89_firmware_can_use_floats_integers_or_its_own_encoding(tmp_path):
    network, X = make_dense_network(0, [2, 1], classes=False)
    source = sd.export(network, "c", tmp_path)
    manifest, row = json.loads((tmp_path / "model.manifest.json").read_text()), X[:1].round(3)
    own = np.rint((row[0] - manifest["input_offset"]) / manifest["input_step"])
    body = f"""
        const float raw[MODEL_N_INPUTS] = {{{format_floats(row)}}}, scales[] = MODEL_SCORE_SCALES;
        const int32_t readings[] = {{{1000 * row[0, 0]:.0f}, {1000 * row[0, 1]:.0f}}};
        const float offsets[] = MODEL_SCORE_OFFSETS;
        float out[MODEL_N_OUTPUTS];
        int32_t scores[MODEL_N_OUTPUTS];
        model_input x;
        int wrong = model_predict_float(raw, out) | model_self_test();
        wrong |= model_encode_int(readings, 3, &x) | model_predict(&x, scores);
        printf("%f %f ", out[0], MODEL_SCORE_OFFSET + MODEL_SCORE_SCALE * (float)scores[0]);
        x.values[0] = {own[0]:.0f}, x.values[1] = {own[1]:.0f};
        wrong |= model_predict(&x, scores);
        printf("%f", offsets[0] + scales[0] * (float)scores[0]);
        return wrong || model_encode_int(readings, 10, &x) != MODEL_BAD_DECIMALS;"""
    actual = run_program(build_program(tmp_path, wrap_main(body), source)).split()
    expected = pytest.approx(network.predict(row)[0], abs=network.head.rmse[0] / 10)
    assert list(map(float, actual)) == [expected] * 3
    strict = ["-std=c89", "-pedantic-errors", "-fsyntax-only", f"-I{source.parent}"]
    run_command(["gcc", *strict, tmp_path / "main.c"], "compiling")


def test_colliding_enum_constants_are_independent_of_order():
    names = ("a b", "a-b", "A_B", "names", "药", "薬", "", "-1", "1")
    network = make_dense_network(0, [len(names), 2])[0]
    first, second = (
        build_enums(replace(network, preprocessing=(replace(network.features, names=order),)))[0][1]
        for order in (names, names[::-1])
    )
    assert first == second
    assert sorted(first.values()) == sorted(names)
    assert "INPUT_NAMES" not in first
    assert all(re.fullmatch("[A-Z0-9_]+", symbol) for symbol in first)


@pytest.mark.parametrize("case", ["threshold", "total"])
def test_the_readmes_thresholds_give_pythons_labels(case, tmp_path):
    network, X = TABLES[case]()
    points = [{"threshold": p, "sensitivity": 1 - p, "specificity": p} for p in (0.05, 0.25, 0.35)]
    network = replace(network, training={"thresholds": points})
    source = sd.export(network, "c", tmp_path, data=X, tolerance=5e-4)
    rows = re.findall(r"^\| (0\.\d+) \| (-?\d+) \|", (tmp_path / "README.md").read_text(), re.M)
    body = f"""
        const float raw[] = {{{format_floats(X)}}};
        const int32_t thresholds[] = {{MODEL_THRESHOLD, {", ".join(row[1] for row in rows)}}};
        for (int row = 0; row < {len(X)}; row++) {{
            model_input x;
            int32_t scores[MODEL_N_OUTPUTS];
            model_encode(&raw[row * MODEL_N_INPUTS], &x);
            printf("%d ", model_predict(&x, scores));
            for (int k = 0; k < 4; k++) printf("%d ", model_decide(scores, thresholds[k]));
        }}"""
    actual = np.array(
        run_program(build_program(tmp_path, wrap_main(body), source)).split(), int
    ).reshape(-1, 5)
    thresholds = [network.head.threshold] * 2 + [float(row[0]) for row in rows]
    for labels, threshold in zip(actual.T, thresholds, strict=True):
        moved = replace(network, head=replace(network.head, threshold=threshold))
        assert np.array(network.outputs)[labels].tolist() == moved.predict(X).tolist()
    assert len({tuple(labels) for labels in actual.T}) == 4


@pytest.mark.parametrize("make_network", [make_table_network, make_stream_network])
def test_the_readmes_sample_compiles_until_the_layout_changes(make_network, tmp_path):
    network = make_network(guarded=False)[0]
    source = sd.export(network, "c", tmp_path)
    glue = tmp_path / "glue.c"
    glue.write_text(re.search("```c\n(.*?)```", (tmp_path / "README.md").read_text(), re.S)[1])
    command = [require_program("gcc"), *WARNINGS, f"-I{source.parent}", "-fsyntax-only", glue]
    [layer] = network.layers
    sd.export(replace(network, layers=(replace(layer, bias=-layer.bias),)), "c", tmp_path)
    run_command(command, "compiling")
    with pytest.warns(UserWarning, match="Classes moved: 'run' from 2 to 1, 'walk' from 1 to 2"):
        sd.export(
            replace(network, head=ClassificationHead("state", ("rest", "run", "walk"))),
            "c",
            tmp_path,
        )
    with pytest.raises(CheckError, match="outputs have changed"):
        run_command(command, "compiling")


def test_layout_hash_ignores_channel_selection_but_not_count_scales():
    network = make_stream_network(guarded=False)[0]
    layout = build_layout(network)
    fewer = layout | {"inputs": ["ax"], "rate": 50.02}
    assert hash_layout(fewer) == hash_layout(layout)
    assert describe_changes(layout, fewer) == []
    assert describe_changes(fewer, layout) == [
        "Channels that were unused and are now needed: 'ay', 'az'."
    ]
    for change in ({"counts_per_unit": [1000.0] * 4}, {"hop": 5}, {"rate": 100.0}):
        assert hash_layout(layout | change) != hash_layout(layout)
        assert len(describe_changes(layout, layout | change)) == 1


def test_firmware_that_scales_scores_itself_stops_compiling_for_a_log_response(tmp_path):
    source = sd.export(TABLES["logarithm"]()[0], "c", tmp_path)
    with pytest.raises(CheckError, match="MODEL_SCORE_SCALE"):
        build_program(tmp_path, wrap_main("return MODEL_SCORE_SCALE > 1;"), source)


def test_a_source_refuses_the_header_of_another_export(tmp_path):
    network = make_dense_network(0, [3, 2])[0]
    sources = [
        sd.export(network, "c", tmp_path / "a"),
        sd.export(network, "c", tmp_path / "b", optimize="size"),
        sd.export(make_dense_network(1, [3, 2])[0], "c", tmp_path / "c"),
    ]
    for source in sources[1:]:
        source.with_suffix(".h").write_bytes(sources[0].with_suffix(".h").read_bytes())
        with pytest.raises(CheckError, match="come from different exports"):
            run_command([require_program("gcc"), "-fsyntax-only", source], "compiling")


def test_a_windowed_model_is_called_as_its_manifest_says(tmp_path):
    network, recordings = make_stream_network(smooth=1)
    source = sd.export(network, "c", tmp_path, tolerance=5e-4)
    manifest = json.loads((tmp_path / "model.manifest.json").read_text())
    assert manifest["channels"] == ["ax", "ay", "az", "temp"]
    counts = np.rint(recordings[1] * manifest["counts_per_unit"]).astype(int)
    body = f"""
        const int16_t frames[] = {{{", ".join(map(str, counts.ravel()))}}};
        int32_t scores[MODEL_N_OUTPUTS];
        model_stream stream;
        model_stream_init(&stream);
        for (int t = 0; t < {len(counts)}; t++) {{
            const int r = model_stream_push(&stream, &frames[t * MODEL_N_CHANNELS], 1, scores);
            if (r != MODEL_NOT_READY) printf("%d ", r);
        }}
        return MODEL_USES_CHANNEL_TEMP || !MODEL_USES_CHANNEL_AX || MODEL_CHANNEL_TEMP != 3;"""
    labels = [network.outputs.index(label) for label in network.predict(recordings[1])]
    is_flagged = network.is_unknown(recordings[1]) | network.is_out_of_range(recordings[1])
    expected = np.where(is_flagged, -8, labels)
    assert run_program(build_program(tmp_path, wrap_main(body), source)).split() == list(
        map(str, expected)
    )


def test_banner_command_reproduces_the_export_without_absolute_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    network, X = make_dense_network(0, [3, 4, 2])
    (tmp_path / "my models").mkdir()
    sd.save(network, "my models/gait.json")
    np.savetxt("rows.csv", X, delimiter=",", header=",".join(network.inputs), comments="")
    options = ["--data", tmp_path / "rows.csv", "--chip", "nrf52", "--tolerance", "0.002"]
    run_cli(
        capsys, "export", tmp_path / "my models/gait.json", "--target", "c", *options, "-o", "a"
    )
    text = (tmp_path / "a/src/gait.c").read_text()
    assert tmp_path.name not in text
    assert "A classifier of 2 classes, from 3 inputs. It has a layer of 4 sigmoid units" in text
    command = re.search(r"\* +sparsedeploy (.*?)\n \* A", text, re.S)[1].replace("\\\n * ", "")
    assert run_cli(capsys, *shlex.split(command))[0] == 0
    assert (tmp_path / "generated/gait/src/gait.c").read_text() == text
