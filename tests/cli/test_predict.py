"""`sparsedeploy predict`."""

import io
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from networks import make_switch_network, set_positive_class
from support import run_cli
from tables import make_small_table, write_text

from sparsedeploy import load, save
from sparsedeploy.cli.reading import read_for_model
from sparsedeploy.data.formats import delimited
from sparsedeploy.data.layout.parsed import Table
from sparsedeploy.network.heads import ClassificationHead, RegressionHead
from sparsedeploy.network.layers import Dense
from sparsedeploy.network.model import Network
from sparsedeploy.network.preprocessing.features import Features

# Unscaled, with a median of 10 for missing values.
FEATURES = Features.from_data(np.array([[0, 0], [10, 10], [20, 20]]), "ab", standardize=False)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The logit of model.json is a - b. sums.json gives a + b and a - b, with the sentinel -200."""
    monkeypatch.chdir(tmp_path)
    save_classifier("class", ("no", "yes"))
    layer, target = (
        Dense([[1, 1], [1, -1]], [0, 0]),
        RegressionHead(("sum", "less"), [1, 1], [1, 1]),
    )
    save(Network((replace(FEATURES, missing=(-200,)),), (layer,), target), "sums.json")


def save_classifier(name, labels):
    save(
        Network((FEATURES,), (Dense([[0, 1], [0, -1]], [0, 0]),), ClassificationHead(name, labels)),
        "model.json",
    )


@pytest.fixture
def predict(tmp_path, capsys):
    def predict(text, *arguments):
        return run_cli(
            capsys, "predict", *arguments, "--data", write_text(tmp_path / "t.csv", text)
        )

    return predict


def parse_csv(out):
    return pd.read_csv(io.StringIO(out), dtype={"id": str})


def test_columns_are_matched_by_name_and_only_the_inputs_are_needed(predict):
    status, out, _ = predict("junk,B ,id,a\nx,1,007,3\n1,2.5,010,0.5\n")
    table, yes = parse_csv(out), 1 / (1 + np.exp([-2, 2]))
    assert (status, list(table)) == (0, ["id", "class", "p_no", "p_yes"])
    assert table[["id", "class"]].to_numpy().tolist() == [["007", "yes"], ["010", "no"]]
    np.testing.assert_allclose(table[["p_no", "p_yes"]].T, [1 - yes, yes], rtol=1e-11)


def test_missing_values_and_saved_sentinels_are_imputed_and_counted(predict, monkeypatch):
    monkeypatch.setattr(
        delimited, "CHUNK_CHARACTERS", 4
    )  # the first missing value is in a later block
    _, out, err = predict("a,b\n1,2\n3,4\n-200,1\n,\n5,ND\n", "sums.json", "--missing", "ND")
    assert parse_csv(out).to_dict("list") == {
        "sum": [3, 7, 11, 20, 15],
        "less": [-1, -1, 9, 0, -5],
        "filled": [0, 0, 1, 2, 1],
    }
    assert "3 of 5 rows" in err


def test_a_constant_model_needs_no_column(predict):
    features = FEATURES.select_outputs(np.zeros(2, bool))
    target = RegressionHead(("y",), [1], [1])
    save(Network((features,), (Dense(np.zeros((0, 1)), [4.5]),), target), "model.json")
    assert parse_csv(predict("c,d\n1,2\n3,4\n")[1]).to_dict("list") == {"y": [4.5, 4.5]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,bb\n1,2\n", "no column 'b'; did you mean 'bb'?"),
        ("c,d\n1,2\n", "no column 'a'; it has 'c', 'd'. It also lacks 'b'."),
        ("a,b,b\n1,2,3\n", "more than one column 'b'"),
        ("a,b\n1,2\n3,high\n", "row 3, column 'b' holds 'high'"),
        ("a,b\n1,2\n1e308,-1e308\n", "too large"),
    ],
)
def test_bad_data_prints_one_message_and_no_rows(predict, text, message):
    status, out, err = predict(text)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_formulas_stay_text_and_numbers_stay_numbers(predict):
    save_classifier("=HYPERLINK(1)", (-1, "@SUM(A1)"))
    _, out, _ = predict('id,a,b\n=1+1,0,1\n"+x, ""y""",1,0\n-2.5,0,1\nk;=2,0,1\n-/-,0,1\n')
    table = parse_csv(out)
    assert list(table) == ["id", "'=HYPERLINK(1)", "p_-1", "p_@SUM(A1)"]
    assert table["id"].tolist() == ["'=1+1", '\'+x, "y"', "-2.5", "k;'=2", "'-/-"]
    assert table.iloc[:2, 1].tolist() == ["-1", "'@SUM(A1)"]


@pytest.mark.parametrize("model", ["model.json", "sums.json"])
def test_the_output_replaces_only_earlier_predictions(predict, tmp_path, model):
    output, data = tmp_path / "out.csv", "id,a,b\nu,1,2\nv,,4\n"
    assert predict("a,b\n1,2\n", model, "-o", output)[:2] == (0, "")
    assert predict(data, model, "-o", output)[0] == 0
    previous_output = output.read_text()
    assert previous_output == predict(data, model)[1]
    assert predict("a,b\n1,x\n", model, "-o", output)[0] == 2
    assert output.read_text() == previous_output

    annotated = previous_output.replace("\n", ",seen\n")
    for user_content in (
        previous_output.replace("u,", "w,"),
        previous_output.replace("\nv", ",\nv"),
        "id,sum,less\nu,3.5,1\n",
        annotated,
        make_small_table().to_csv(),
        "notes",
    ):
        status, _, err = predict(data, model, "-o", write_text(output, user_content))
        assert (status, output.read_text(encoding="utf-8")) == (2, user_content)
        assert "not an unchanged table of predictions" in err


def test_rows_stream_through_a_few_small_blocks(predict, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", 1000)
    blocks, live_row_counts, get_finite_numbers = weakref.WeakSet(), [], Table.get_finite_numbers

    def count_live_rows(table):
        blocks.add(table)
        live_row_counts.append(sum(map(len, blocks)))
        return get_finite_numbers(table)

    monkeypatch.setattr(Table, "get_finite_numbers", count_live_rows)
    assert len(parse_csv(predict("a,b\n" + "1.5,2.25\n" * 5000)[1])) == 5000
    assert max(live_row_counts) < 300


def test_an_empty_row_keeps_its_index_or_is_reported(predict):
    assert len(parse_csv(predict("a,b,c\n1,2,3\n,,\n3,4,5\n")[1])) == 3
    _, out, err = predict("id,a,b\nu,1,2\n,,\n\nv,3,4\n")
    assert (parse_csv(out)["id"].tolist(), "2 rows with no sample" in err) == (["u", "v"], True)


def test_rows_out_of_range_are_flagged_and_counted(predict):
    _, out, err = predict("a,b\n1,2\n5000,2\n,4\n", "sums.json")
    table = parse_csv(out)
    assert list(table) == ["sum", "less", "filled", "flag"]
    assert table["flag"].fillna("").tolist() == ["", "out of range", ""]
    assert "Flagged 1 of 3 rows (1 out of range)" in err


def test_the_label_follows_the_threshold(predict):
    save(set_positive_class(load("model.json"), 1, 0.9), "model.json")
    assert parse_csv(predict("a,b\n1,0\n3,0\n")[1])["class"].tolist() == ["no", "yes"]


def test_a_category_is_read_as_text_and_an_unseen_level_is_flagged(predict):
    network = load("sums.json")
    features = replace(FEATURES, levels={"b": ("01", "Oslo", "x")})
    save(replace(network, preprocessing=(features,)), "model.json")
    table = parse_csv(predict("a,b\n1,01\n1,oslo\n1,Bern\n")[1])
    assert (table["sum"][:2].tolist(), table["flag"].notna().tolist()) == ([1, 2], [0, 0, 1])


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        (("0.50", "1.50"), ["1.50", "0.50", "0.5"], ["1.50", "0.50", "0.50"]),
        (("1.1", "1.10"), ["1.10", "1.1", ""], ["1.10", "1.1", None]),
        ((0, 1), ["1,0", "0", "other"], [1, 0, "other"]),
        (None, ["102,0", "3,5", "4"], [[102], [3.5], [4]]),
    ],
)
def test_labels_are_converted_to_the_encoding_of_the_model(tmp_path, labels, cells, expected):
    target = ClassificationHead("y", labels) if labels else RegressionHead(("y",), [1], [1])
    layer = Dense(np.ones((2, len(target.outputs))), np.zeros(len(target.outputs)))
    path = write_text(tmp_path / "t.csv", "a;b;y\n" + "".join(f"1;2;{cell}\n" for cell in cells))
    rows = read_for_model(Network((FEATURES,), (layer,), target), path, labels=True)
    assert rows.y.tolist() == expected


def test_a_clusterwise_model_names_each_rows_cluster(predict):
    network, X = make_switch_network(0, inputs=3, clusters=2, outputs=1)
    save(network, "model.json")
    table = parse_csv(predict(pd.DataFrame(X, columns=network.inputs).to_csv(index=False))[1])
    assert table["cluster"].tolist() == network.predict_cluster(X).tolist()
    assert table["cluster"].nunique() == 2


def test_a_windowed_model_predicts_each_window_of_each_recording(predict, capsys):
    rows = np.arange(800)
    loud = rows // 100 % 2
    x = np.random.default_rng(0).normal(0, 10 + 200 * loud).round()
    frame = pd.DataFrame({"t (ms)": 20 * rows, "recording": rows // 100, "x": x})
    frame.assign(act=np.where(loud, "loud", "calm")).to_csv("train.csv", index=False)
    options = "--label act --window 0.4s --model ridge --alpha 0.1 --jobs 1"
    assert run_cli(capsys, "train", "train.csv", *options.split())[0] == 0

    _, out, err = predict(frame[60:205].to_csv(index=False))
    table = parse_csv(out)
    assert table["recording"].tolist() == [0] * 3 + [1] * 9
    assert table["start"].tolist() == [0, 10, 20, *range(0, 90, 10)]
    assert table["act"].tolist() == ["calm"] * 3 + ["loud"] * 9
    assert "1 recording shorter than the window" in err
    status, _, err = predict(frame.assign(**{"t (ms)": 10 * rows}).to_csv(index=False))
    assert (status, "Resampled from 100 Hz to the model's 50 Hz" in err) == (0, True)
