import pytest
from support import run_cli

import sparsedeploy as sd
from sparsedeploy.errors import is_command_line


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--max-flash must be positive", "max_flash must be positive"),
        ("pass --task=regression if so", "pass task='regression' if so"),
        ("pass --drop 'time' or --no-time-blocks", "pass drop='time' or time_blocks=False"),
        ("--sensitivity 0.99 needs 99 rows", "sensitivity=0.99 needs 99 rows"),
        ("--transform=log-ratio, or --hop=8.", "transform='log-ratio', or hop=8."),
        ("--window=2.5s needs --rate.", "window='2.5s' needs rate."),
        ("--window=2s needs --rate.", "window='2s' needs rate."),
        ("--jobs 0 (or --seed -1)", "n_jobs=0 (or random_state=-1)"),
        ("column 'a--b' is empty", "column 'a--b' is empty"),
    ],
)
def test_python_errors_name_keywords(message, expected):
    assert str(sd.InputError(message)) == expected


def test_the_command_line_separates_an_option_from_its_value():
    with is_command_line.set(True):
        assert (
            str(sd.InputError("--task=anomaly, not --drop 'a=b'"))
            == "--task anomaly, not --drop 'a=b'"
        )


def test_one_error_names_the_option_or_the_keyword(tmp_path, capsys):
    path = tmp_path / "table.csv"
    path.write_text("x,y\n" + "".join(f"{index * 7 % 11},{index / 3}\n" for index in range(30)))
    status, _, error = run_cli(capsys, "train", path, "--label", "y", "--unknown-rate", "7")
    assert status == 2
    assert "--unknown-rate" in error
    with pytest.raises(sd.InputError, match="unknown_rate"):
        sd.train(sd.read_table(path, label="y"), unknown_rate=7)
