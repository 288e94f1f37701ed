"""The entry points of an export. `--help` imports this module, so it loads no NumPy."""

from collections.abc import Sequence

from sparsedeploy.errors import format_suggestion, require

TABLE_ENTRIES = {
    "predict": "NAME_predict alone",
    "with_encoder": "NAME_encode and NAME_predict",
    "encode_int": "NAME_encode_int, NAME_predict, the guard, and any probabilities or intervals",
    "predict_float": "NAME_predict_float",
}
STREAM_ENTRIES = {
    "stream": "NAME_stream_push, given a hop as one block",
    "stream_by_block": "NAME_stream_push, given a hop in blocks of 16 frames",
    "stream_by_frame": "NAME_stream_push, given a hop one frame at a time",
}
ENTRIES = TABLE_ENTRIES | STREAM_ENTRIES
# It is profiled, but a budget's cycles are those of a prediction.
ADAPTER_ENTRIES = {
    "add_example": "NAME_adapter_add_example. All rows count the adapter's flash and RAM"
}


def select_entries(windowed: bool, names: Sequence[str] | None = None) -> list[str]:
    """Return `names` after validating them, or by default all entry points of the model."""
    known = STREAM_ENTRIES if windowed else TABLE_ENTRIES
    for name in names or ():
        kind = "a windowed model" if windowed else "a model without windows"
        hint = f"{', '.join(known)}{format_suggestion(name, known)}"
        require(name in known, f"{kind} has no entry point {name!r}, but has {hint}")
    return list(names or known)
