"""`verify`: what it passes, and the faults that it must catch."""

import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from compiled import STRICT, export_c
from deployed import SENTINEL, TABLES, make_stream_network
from networks import make_dense_network
from support import require_program, run_cli

import sparsedeploy as sd
from sparsedeploy.errors import CheckError
from sparsedeploy.verification import bit_exact
from sparsedeploy.verification.execution import create_emulated_device, create_host_device
from sparsedeploy.verification.graph import check_graph
from sparsedeploy.verification.reference import Reference
from sparsedeploy.verification.toolchains import get_program_name, run_command


@pytest.fixture
def no_cross_compiler(monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if "-gcc" in name else which(name))


@pytest.fixture
def project(tmp_path, monkeypatch, capsys, no_cross_compiler):
    """An export directory with both targets."""
    network, X = make_dense_network(0, [6, 9, 3])
    monkeypatch.chdir(tmp_path)
    sd.save(network, "model.json")
    X[0, 0], X[1, 1] = np.nan, 1e12
    pd.DataFrame(X, columns=network.inputs).to_csv("rows.csv", index=False)
    for target in ("c", "onnx"):
        assert run_cli(capsys, "export", "--target", target)[0] == 0
    return tmp_path / "generated" / "model"


def test_verify_passes_and_lists_skipped_stages(project, capsys):
    status, output, _ = run_cli(capsys, "verify", "--data", "rows.csv")
    assert status == 0
    assert re.search(r"C on this machine .* yes +ok", output)
    assert "outside the C's input range: 1 of the rows" in output
    assert "Not run: C on emulated Cortex-M4: arm-none-eabi-gcc is not on PATH" in output


def test_verify_detects_uncovered_edits_but_allows_reformatting(project, capsys):
    source = project / "src" / "model.c"
    source.write_bytes(b"/* Reviewed. */" + source.read_bytes().replace(b"\n", b"\r\n"))
    assert run_cli(capsys, "verify")[0] == 0
    source.write_text(source.read_text().replace("pgm_read_word", "pgm_read_byte"))
    status, _, error_text = run_cli(capsys, "verify")
    assert status == 1
    assert "was changed after the export" in error_text


@pytest.mark.parametrize("target", ["c", "onnx"])
def test_an_export_of_another_model_fails(target, project, capsys):
    sd.export(make_dense_network(1, [6, 9, 3])[0], target, project)
    status, _, error_text = run_cli(capsys, "verify")
    assert status == 1
    assert "exported from another model" in error_text


def test_verify_finds_a_renamed_export_or_makes_a_temporary_one(project, capsys):
    shutil.rmtree(project)
    status, _, notes = run_cli(capsys, "verify")
    assert (status, notes.count("temporary")) == (0, 2)
    run_cli(capsys, "export", "--target", "c", "--name", "gait")
    status, _, notes = run_cli(capsys, "verify")
    assert (status, notes.count("temporary")) == (0, 1)


@pytest.mark.parametrize(
    ("case", "core"), [*zip(TABLES, ["m0plus", "m4", "m23", "rv32imc"], strict=True)]
)
def test_every_preprocessing_step_passes_on_the_target_core(case, core, tmp_path):
    require_program("arm-none-eabi-gcc"), require_program("riscv64-unknown-elf-gcc")
    network, X = TABLES[case]()
    X[0, 0], X[1, 1], X[2, 4] = np.nan, SENTINEL, 7
    sd.export(network, "c", tmp_path, data=X, core=core)
    sd.export(network, "onnx", tmp_path, data=X, plain=case == "total")
    result = sd.verify_export(network, tmp_path, X)
    assert result.failures == []
    assert [stage.is_bit_exact for stage in result.stages] == [None, None, True]
    assert result.out_of_range_count == 1
    assert result.stages[-1].unknown_agreement > 0.97


def test_recordings_are_replayed_on_every_core(tmp_path):
    require_program("arm-none-eabi-gcc"), require_program("riscv64-unknown-elf-gcc")
    network, recordings = make_stream_network(smooth=3, positive=1, threshold=0.3)
    recordings[0][5:9, 1] = np.nan
    result = sd.verify_export(network, tmp_path, recordings=[*recordings, recordings[0][:5]])
    assert result.failures == []
    assert (result.n_rows, result.n_recordings) == (3 * 48, 3)
    assert [stage.is_bit_exact for stage in result.stages[2:]] == [True] * 4
    assert min(stage.label_agreement for stage in result.stages) > 0.97


def test_an_emulated_core_replays_a_sample_of_long_recordings(tmp_path, monkeypatch):
    require_program("arm-none-eabi-gcc")
    network, recordings = make_stream_network()
    monkeypatch.setattr("sparsedeploy.verification.verification._MAX_EMULATED_FRAMES", 200)
    sd.export(network, "c", tmp_path, core="m4")
    result = sd.verify_export(network, tmp_path, recordings=[recordings[0], recordings[1][:99]] * 2)
    assert result.failures == []
    assert result.stages[-1].name == "C on emulated Cortex-M4, 1 recording in 3, first 200 frames"
    assert result.stages[-1].is_bit_exact and result.stages[-1].label_agreement == 1


def test_synthetic_recordings_wrap_the_vote_buffer(tmp_path):
    """The planted fault changes the class only after 255 windows."""
    export = export_c(make_stream_network(smooth=255, guarded=False)[0], tmp_path)
    export.source.write_text(
        f"""#define model_stream_push original_push
        #define model_stream_init original_init
        {export.source.read_text()}
        #undef model_stream_push
        #undef model_stream_init
        static int window_count;
        void model_stream_init(model_stream *s) {{ window_count = 0; original_init(s); }}
        int model_stream_push(model_stream *s, const int16_t *x, unsigned n, int32_t *y) {{
            const int result = original_push(s, x, n, y);
            return result != MODEL_NOT_READY && ++window_count > 255 ? !result : result;
        }}"""
    )
    cases = bit_exact.build_synthetic_cases(export.network)
    assert (
        bit_exact.run_cases(
            export.network, cases, create_host_device(export, [require_program("gcc")])
        )[1]
        == "stream_push"
    )


@pytest.mark.parametrize("core", ["m4", "m0plus", "rv32imc"])
@pytest.mark.parametrize("statement", ["(void)*word", "*word = 0"])
def test_a_misaligned_load_or_store_is_detected(core, statement, tmp_path):
    require_program(get_program_name(core, "gcc"))
    export = export_c(make_dense_network(0, [6, 3])[0], tmp_path)
    export.source.write_text(
        f"""#define model_decode original_decode
        {export.source.read_text()}
        #undef model_decode
        static volatile int offset = 2;
        void model_decode(const int32_t *scores, float *out) {{
            volatile int32_t *word = (volatile int32_t *)((char *)out + offset);
            {statement};
            original_decode(scores, out);
        }}"""
    )
    cases = bit_exact.build_synthetic_cases(export.network)
    with pytest.raises(
        CheckError, match=r"misaligned access of 4 bytes|M0\+: Unhandled CPU exception"
    ):
        bit_exact.run_cases(export.network, cases, create_emulated_device(export, core))


# Each function's parameters, and a fault to inject after a call of the original.
FAULTS = {
    "encode": ("const float *a, model_input *b", "r = 0"),
    "encode_int": ("const int32_t *a, unsigned b, model_input *c", "c->values[0] += b > 0"),
    "predict": ("const model_input *a, int32_t *b", "b[1] ^= 1"),
    "is_unknown": ("const model_input *a, const int32_t *b", "r = 0"),
    "decide": ("const int32_t *a, int32_t b", "r = 0"),
    "probabilities": ("const int32_t *a, uint16_t *b", "b[0] ^= 1"),
    "decode": ("const int32_t *a, float *b", "b[0] *= 1.0000002f"),
    "predict_float": ("const float *a, float *b", "r = r < -7 ? r + 8 : r"),
    "self_test": ("", "r = 1"),
    "stream_push": ("model_stream *a, const int16_t *b, unsigned c, int32_t *d", "d[0] ^= c == 7"),
    "stream_get_class": ("const model_stream *a", "r = 0"),
    "stream_get_status": ("const model_stream *a", "r = 0"),
    "stream_get_input": ("const model_stream *a, model_input *b", "b->values[0] ^= 64"),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    models = {False: TABLES["threshold"]()[0], True: make_stream_network()[0]}
    return {key: export_c(item, tmp_path_factory.mktemp("c")) for key, item in models.items()}


@pytest.mark.parametrize("function", FAULTS)
def test_a_fault_in_any_public_function_is_caught_and_named(function, exports, tmp_path):
    export, (parameters, fault) = exports[function.startswith("stream")], FAULTS[function]
    inner = f"model_true({', '.join(re.findall(r'[a-d](?=,|$)', parameters))})"
    body = f"int model_{function}({parameters}) {{ int r = {inner}; {fault}; return r; }}"
    if function in ("probabilities", "decode", "stream_get_input"):
        body = f"void model_{function}({parameters}) {{ {inner}; {fault}; }}"
    source = tmp_path / "model.c"
    shutil.copy(export.source.with_suffix(".h"), tmp_path)
    source.write_text(
        f'#define model_{function} model_true\n#include "{export.source}"\n'
        f"#undef model_{function}\n{body}"
    )
    device = create_host_device(replace(export, source=source), [require_program("gcc")])
    cases = bit_exact.build_synthetic_cases(export.network)
    assert bit_exact.run_cases(export.network, cases, device)[1] == function


@pytest.mark.parametrize(
    ("is_target", "factor", "error_text"),
    [
        (lambda t, network: t.shape == network.layers[0].weights.shape, 1.1, "the tolerance"),
        (lambda t, _: t.size == 1 and t.item() == np.float32(SENTINEL), 2, "missing values"),
        (lambda t, _: t.size == 1 and t.item() == np.float32(0.2), 2, "the label differs"),
        (
            lambda t, network: np.isclose(-t, network.novelty_detector.limits[0]).any(),
            0.5,
            "the novelty flag differs",
        ),
    ],
    ids=["weight", "sentinel", "threshold", "guard"],
)
def test_a_wrong_constant_in_the_graph_is_caught(is_target, factor, error_text, tmp_path):
    network, X = TABLES["threshold"]()
    path, X = sd.export(network, "onnx", tmp_path), X.astype(np.float32)
    assert not check_graph(path, Reference(network, X)).failure
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype.kind == "f" and is_target(values, network):
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(values * values.dtype.type(factor), tensor.name)
            )
    onnx.save(model, path)
    assert error_text in check_graph(path, Reference(network, X)).failure


def test_harness_is_bit_exact_under_wine(exports, tmp_path, monkeypatch):
    """Built by MinGW and run by Wine, whose C library has Windows's text streams."""
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    export = exports[False]
    device = create_host_device(
        export, [require_program("x86_64-w64-mingw32-gcc"), *STRICT], [require_program("wine")]
    )
    cases = bit_exact.build_synthetic_cases(export.network)
    assert {10, 26} <= set(cases[1].requests[0].data)  # a line's end and a file's, in text mode
    try:
        assert bit_exact.run_cases(export.network, cases, device)[1] is None
    finally:
        run_command([require_program("wineserver"), "--wait"], "waiting for Wine")
        shutil.rmtree(tmp_path / "wine")  # The Wine prefix is large.
