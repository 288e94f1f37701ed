"""The generated C, compiled and run on this machine and on emulated cores."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from compiled import (
    STRICT,
    assert_bit_exact,
    export_c,
    generate_edge_case_rows,
    get_sanitizer_command,
    run_on_device,
)
from networks import EXAMPLES, make_dense_network, make_random_network
from support import require_program

import sparsedeploy as sd
from sparsedeploy.backends.cores import DEFAULT_CORES
from sparsedeploy.network.heads import ClassificationHead
from sparsedeploy.verification.execution import create_emulated_device, create_host_device
from sparsedeploy.verification.toolchains import (
    compile_object,
    get_program_name,
    link_image,
    run_command,
)

NAMES = ["a*/b", "/*", "2nd", "int", "µ-wave", '"x"\\', "Case", "case", "??/", "two\nlines", "<b>|"]


def run_program(directory, text, *sources, compiler="gcc", suffix=".c"):
    main = directory / f"main{suffix}"
    main.write_text(text)
    includes = [f"-I{source.parent}" for source in sources]
    objects = [directory / f"{index}.o" for index in range(len(sources))]
    for source, result in zip(sources, objects, strict=True):
        run_command([require_program("gcc"), *STRICT, "-c", source, "-o", result], "compiling")
    run_command(
        [
            require_program(compiler),
            "-Wall",
            "-Werror",
            *includes,
            main,
            *objects,
            "-o",
            directory / "main",
        ],
        "cc",
    )
    return subprocess.run([directory / "main"], capture_output=True, check=True).stdout.decode()


@pytest.mark.parametrize("example", EXAMPLES)
def test_c_is_bit_exact_on_every_core(example, tmp_path):
    """The examples rotate through the cores of each dialect and the optimization levels."""
    example_index = list(EXAMPLES).index(example)
    export = export_c(
        EXAMPLES[example]()[0], tmp_path, optimize=["speed", "size"][example_index % 4 == 3]
    )
    X = generate_edge_case_rows(export)
    for index, core in enumerate(
        [DEFAULT_CORES, ("m23", "m33", "rv32imc")][example_index % 4 == 1]
    ):
        require_program(get_program_name(core, "gcc"))
        level = ["-O0", "-Os", "-O2"][(example_index + index) % 3]
        assert_bit_exact(
            export,
            X,
            run_on_device(create_emulated_device(export, core, [level, *STRICT]), export, X),
        )


@pytest.mark.parametrize("seed", range(100, 110))
def test_sanitizers_find_nothing_in_random_networks(seed, tmp_path):
    compiler = [*get_sanitizer_command(["gcc", "clang"][seed // 2 % 2]), *STRICT]
    options = {"optimize": ["speed", "size"][seed % 2], "core": [None, "portable"][seed // 4 % 2]}
    export = export_c(make_random_network(seed)[0], tmp_path, tolerance=0.01, **options)
    X = generate_edge_case_rows(export, 200)
    assert_bit_exact(export, X, run_on_device(create_host_device(export, compiler), export, X))


@pytest.mark.parametrize("example", ["sigmoid", "soft-density"])
def test_no_floats_no_libc_no_variables_and_only_prefixed_symbols(example, tmp_path):
    require_program("arm-none-eabi-gcc")
    compiled = compile_object("m0plus", export_c(EXAMPLES[example]()[0], tmp_path).source, tmp_path)
    symbols = [
        line.split()[-2:] for line in run_command(["arm-none-eabi-nm", compiled], "nm").splitlines()
    ]
    assert all(name.startswith("__" if kind == "U" else "model_") for kind, name in symbols)
    assert {kind for kind, _ in symbols} <= set("UTtr")
    for function in ("predict", "encode", "encode_int", "self_test", "predict_float"):
        image = link_image("m0plus", [compiled], f"model_{function}", tmp_path)
        linked = run_command(["arm-none-eabi-nm", image], "nm")
        assert not re.search(r"__aeabi_(f|d|u?i2f)", linked)
        assert ("model_test_" in linked) == (function == "self_test")


@pytest.mark.parametrize("decimals", [0, 3, 9])
def test_integer_readings_encode_as_their_floats_do(decimals, tmp_path):
    network, _ = make_dense_network(0, [5, 2])
    X = np.random.default_rng(0).integers(-3000, 4096, (60, 5)) / 10**decimals
    features = replace(network.features.from_data(X), missing=(-200 / 10**decimals,))
    export = export_c(replace(network, preprocessing=(features,)), tmp_path)
    readings = np.rint(X * 10**decimals).astype(np.int64)
    readings[:6, 0] = [0, -200, -(2**31), 2**31 - 1, -(2**31) + 1, 1]
    table = ", ".join(map(str, readings.ravel()))
    output = run_program(
        tmp_path,
        f"""#include <stdio.h>
        #include "model.h"
        static const int32_t readings[] = {{{table}}};
        int main(void) {{
            model_input x;
            for (int row = 0; row < 60; row++) {{
                printf("%d ", model_encode_int(readings + 5 * row, {decimals}, &x));
                for (int i = 0; i < 5; i++) printf("%d ", x.values[i]);
            }}
            return model_encode_int(readings, 10, &x) > MODEL_BAD_DECIMALS;
        }}""",
        export.source,
    )
    actual = np.array(output.split(), int).reshape(60, 6)
    x, status = export.network.encoder.encode_integers(readings, decimals)
    np.testing.assert_array_equal(actual, np.c_[status, x])
    floats = np.where(readings == -(2**31), np.nan, readings / 10**decimals)
    x, status = export.network.encoder.encode(floats)
    np.testing.assert_array_equal(actual[:, 0], status)
    assert np.abs(actual[:, 1:] - x).max() <= 1


def test_two_models_link_into_one_cpp_program(tmp_path):
    first = export_c(EXAMPLES["sigmoid"]()[0], tmp_path / "a", "gait")
    second = export_c(EXAMPLES["soft-density"]()[0], tmp_path / "b", "dose")
    main = """#include <cstdio>
        #include "gait.h"
        #include "dose.h"
        int main() { std::printf("%d %d", gait_self_test(), dose_self_test()); }"""
    sources = first.source, second.source
    assert run_program(tmp_path, main, *sources, compiler="g++", suffix=".cpp") == "0 0"


def test_the_self_test_fails_on_a_wrong_table(tmp_path):
    source = export_c(EXAMPLES["sigmoid"]()[0], tmp_path, core="portable").source
    source.write_text(re.sub(r"(from unit 4 \*/\s+\{)-?\d+", r"\g<1>999999", source.read_text()))
    main = '#include <stdio.h>\n#include "model.h"\nint main(){printf("%d", model_self_test());}'
    assert run_program(tmp_path, main, source) == "1"


@pytest.mark.parametrize("name", ["a*/b", "2nd", "int", '"x"\\', "stdint", "../药"])
def test_special_characters_in_names_are_escaped(name, tmp_path):
    network, _ = make_dense_network(0, [len(NAMES), len(NAMES)])
    features = replace(network.features, names=tuple(NAMES))
    network = replace(
        network, preprocessing=(features,), head=ClassificationHead("*/", tuple(NAMES))
    )
    export = export_c(network, tmp_path / "out", name)
    assert re.fullmatch("[A-Za-z][A-Za-z0-9_]*", export.name)
    main = f"""#include <stdio.h>
        #include "{export.name}.h"
        const char *inputs[] = {export.name.upper()}_INPUT_NAMES;
        const char *classes[] = {export.name.upper()}_OUTPUT_NAMES;
        int main(void) {{
            for (int i = 0; i < {len(NAMES)}; i++) printf("%s~%s~", inputs[i], classes[i]);
            return {export.name}_self_test();
        }}"""
    assert run_program(tmp_path, main, export.source) == "".join(f"{n}~{n}~" for n in NAMES)
    readme = (tmp_path / "out" / "README.md").read_text()
    assert "<b>" not in readme
    assert "two&#10;lines" in readme


def test_export_is_reproducible(tmp_path):
    contents = []
    for directory in (tmp_path / "a", tmp_path / "b"):
        for target in ("c", "onnx"):
            sd.export(EXAMPLES["sigmoid"]()[0], target, directory)
        files = (path for path in directory.rglob("*") if path.is_file())
        contents.append({path.relative_to(directory): path.read_bytes() for path in files})
    assert contents[0] == contents[1]


def test_an_export_replaces_only_its_own_files(tmp_path):
    sd.export(make_dense_network(0, [3, 2])[0], "c", tmp_path)
    sd.export(make_dense_network(1, [3, 2])[0], "c", tmp_path)
    before = (tmp_path / "src" / "model.c").read_text()
    (tmp_path / "README.md").write_text("my notes")
    with pytest.raises(sd.InputError, match=r"README\.md exists"):
        sd.export(make_dense_network(2, [3, 2])[0], "c", tmp_path)
    assert (tmp_path / "README.md").read_text() == "my notes"
    assert (tmp_path / "src" / "model.c").read_text() == before


def test_export_refuses_to_overwrite_an_edited_sketch(tmp_path):
    sd.export(make_dense_network(0, [3, 2])[0], "c", tmp_path)
    sketch = tmp_path / "examples" / "model_serial" / "model_serial.ino"
    sketch.write_text(sketch.read_text().replace("9600", "115200"))
    with pytest.raises(sd.InputError, match=r"model_serial\.ino was edited"):
        sd.export(make_dense_network(1, [3, 2])[0], "c", tmp_path)
    assert "115200" in sketch.read_text()
