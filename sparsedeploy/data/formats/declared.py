"""Text formats that declare their own layout: ARFF, GEO, GCT, CLS and instrument exports."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from sparsedeploy.data.formats.delimited import TextGrid, find_separator
from sparsedeploy.data.formats.grid import MAX_COLUMNS, Grid, Header, Record, check_limit
from sparsedeploy.errors import InputError, require
from sparsedeploy.names import normalize_name

MAX_PREAMBLE_LINES, MAX_JCAMP_BYTES = 200_000, 16 * 2**20
_AFFN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[Ee][-+]\d+)?")  # a JCAMP-DX number
_QUOTED = r"""'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+\""""
_ATTRIBUTE = re.compile(rf"\s*@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)


class _Device(msgspec.Struct):
    column: list[str]
    label: list[str]
    rate: float = msgspec.field(name="sampling rate")


def read_arff_header(grid: TextGrid) -> Header:
    grid.ignored_pattern = re.compile(rf"""^((?:[^'"%\n]|{_QUOTED})*+)%.*""", re.MULTILINE)
    names, declared, lines = [], dict[str, str](), grid.iter_lines()
    for start, line in enumerate(islice(lines, MAX_PREAMBLE_LINES), 1):  # noqa: B007
        if match := _ATTRIBUTE.match(line):
            names.append(normalize_name(re.sub(r"""\\(.)|^['"]|['"]$""", r"\1", match[1])))
            declared |= {names[-1]: "nominal"} if match[2].startswith("{") else {}
        elif names and line.strip().lower() == "@data":
            break
    else:
        raise InputError(f"{grid.name} is an ARFF file without attributes or an @data line")
    rows = list(islice(filter(str.strip, lines), 200))
    is_sparse = any(row.lstrip().startswith("{") for row in rows)
    require(not is_sparse, f"{grid.name} is a sparse ARFF file; save it as a dense one")
    grid.quote = next(iter(re.findall("['\"]", "".join(rows))), "'")
    grid.separator, grid.escape = "," if "," in "".join(rows) else "\t", "\\"
    return Header(names, start, declared=declared)


def read_geo_header(grid: TextGrid) -> Header:
    lines = islice(grid.iter_lines(), MAX_PREAMBLE_LINES)
    grid.separator = find_separator(grid.name, islice((x for x in lines if "!Sample_" in x[:9]), 8))
    metadata: dict[tuple[str, str], Record] = {}
    records = grid.iter_records()
    for start, record in enumerate(islice(records, MAX_PREAMBLE_LINES), 2):  # noqa: B007
        key, *cells = map(str.strip, record or [""])
        if key == "!series_matrix_table_begin":
            break
        for index, cell in enumerate(cells if key.startswith("!Sample_") else ()):
            name, value, channel = key.removeprefix("!Sample_"), cell, ""
            # Samples need not list their characteristics in the same order.
            if name.startswith("characteristics") and ":" in cell:
                (name, value), channel = map(normalize_name, cell.split(":", 1)), name[-3:]
            metadata.setdefault((name, channel), [""] * len(cells))[index : index + 1] = [value]
    else:
        raise InputError(f"{grid.name} is a GEO file without a !series_matrix_table_begin line")
    header, first = next(records, []), next(records, [])
    require(first[1:], f"{grid.name} holds no values; GEO keeps them in a supplementary file")
    metadata_rows = []
    for (name, channel), row in metadata.items():
        # Of two channels, the one that is constant over samples is the reference.
        other = metadata.get((name, "ch1" if channel == "ch2" else "ch2"))
        is_plain = other is None or len(set(other)) == 1 < len(set(row))
        metadata_rows.append([name if is_plain else f"{name} {channel}", *row])
    grid.ignored_pattern = re.compile(r'^()"?!.*', re.MULTILINE)
    return Header(list(map(normalize_name, header)), start, metadata_rows, samples_in_columns=True)


def read_gct_header(grid: TextGrid) -> Header:
    """Parse the header. Version 1.3 declares metadata rows and columns on its second line."""
    grid.separator = find_separator(grid.name, islice(grid.iter_lines(), 2, None))
    records = islice(grid.iter_records(), 1, None)
    counts = [int(size) for size in re.findall("[0-9]{1,9}", " ".join(next(records, [])))]
    require(len(counts) in (2, 4), f"{grid.name}: a GCT file's second line must give its size")
    row_count, sample_count, extra_columns, extra_rows = [*counts, 1, 0][:4]
    names = list(map(normalize_name, next(records, [])))
    require(
        len(list(filter(None, names[1:]))) == extra_columns + sample_count
        and grid.max_rows >= 3 + extra_rows + row_count,
        f"{grid.name} does not hold the {row_count} rows of {sample_count} samples it declares",
    )
    declared = dict.fromkeys(names[1 : 1 + extra_columns], "no feature")
    return Header(names, 3 + extra_rows, list(islice(records, extra_rows)), True, declared)


def read_adat_header(grid: TextGrid) -> Header:
    """SomaLogic: rows of feature metadata, then the sample columns' names, then the samples."""
    grid.separator, names = "\t", list[str]()
    for start, record in enumerate(islice(grid.iter_records(), MAX_PREAMBLE_LINES), 1):
        if not any(record[:1]) and "SeqId" in record:
            names = record
        elif names and record[0]:
            fields = record[: names.index("SeqId")]
            names = [*fields, "", *names[len(fields) + 1 :]]
            grid.ignored_pattern = re.compile(r"(?m)^()(?=.*\t(Buffer|Calibrator|QC)\t).*")
            grid.skipped = "ADAT's buffer, calibrator and QC rows"
            return Header(names, start, declared=dict.fromkeys(fields, "no feature"))
    raise InputError(f"{grid.name} is an ADAT file without a table of SeqId columns")


def read_rcc_header(grid: TextGrid) -> Header:
    """NanoString: one sample's counts. All lines but those of gene probes are ignored."""
    grid.separator, grid.skipped = ",", "RCC's control probes"
    grid.ignored_pattern = re.compile(r"(?m)^(?:(?:Endogenous\d*|Housekeeping),(.*)|.*)")
    return Header(["gene", "accession", "count"], 0)


def read_opensignals_header(grid: TextGrid) -> Header:
    """A comment holds JSON with the column names, the analog channels and the rate."""
    grid.separator, line = "\t", "".join(islice(grid.iter_lines(), 1, 2))[: 2**20]
    line = " ".join(line.split())  # JSON allows no non-breaking space between its tokens.
    try:
        (device,) = msgspec.json.decode(line.removeprefix("#"), type=dict[str, _Device]).values()
    except ValueError as error:
        raise InputError(f"{grid.name} needs an OpenSignals header of 1 device ({error})") from None
    channels = device.column[-len(device.label) :]
    declared = {name: "no feature" for name in device.column if name not in channels}
    return Header(device.column, 3, declared=declared, rate=device.rate)


# A pattern for the start of the first line, and the function that reads that format's header.
HEADER_READERS = {
    "(?i:@relation)": read_arff_header,
    '"*!(Series|Sample)_': read_geo_header,
    r"#1\.[23][\s,;]*$": read_gct_header,
    r"!Checksum|\^HEADER": read_adat_header,
    "<Header>$": read_rcc_header,
    "# OpenSignals": read_opensignals_header,
}


def read_cls(path: Path) -> list[str]:
    """Return each sample's class name, or its value in a numeric file, in sample order."""
    lines = [line.split() for line in islice(TextGrid(path).iter_lines(), 1000) if line.strip()]
    if lines[:1] == [["#numeric"]] and len(lines) >= 3:
        return lines[2]
    is_cls = len(lines) >= 3 and lines[1][0].startswith("#") and lines[0][0].isdecimal()
    require(is_cls, f"{path} is not a CLS file: its counts, '# names', and then the classes")
    names = " ".join(lines[1]).removeprefix("#").split()
    codes = [code for line in lines[2:] for code in line]
    count, order = lines[0][0], list(dict.fromkeys(codes))
    require(str(len(codes)) == count, f"{path} declares {count} samples but has {len(codes)}")
    if set(codes) <= set(names):
        return codes
    require(len(order) == len(names), f"{path} names {len(names)} classes but uses {len(order)}")
    numbered = list(map(str, range(len(names))))
    require(
        order == numbered or set(order) != set(numbered),
        f"{path} is ambiguous: its codes first appear as {' '.join(order)}, so GSEA and GenePattern"
        f" disagree on which is {names[0]!r}; write the classes' names in place of the codes",
    )
    return [names[order.index(code)] for code in codes]


class JcampGrid(Grid):
    """An uncompressed JCAMP-DX spectrum, as a table of two columns: the axis and the value."""

    decimal = "."

    def __init__(self, text: TextGrid) -> None:
        self.name, self.header = text.name, Header(["spectral axis", "value"], 0)
        check_limit(self.name, text.byte_count, MAX_JCAMP_BYTES, "bytes in a JCAMP-DX file")
        content = re.sub(r"\$\$.*", "", "".join(text.iter_lines()))
        labels = re.findall(r"(?ms)^##(.*?)=(.*?)(?=^##|\Z)", content)
        fields = {re.sub(r"[\W_]", "", name).upper(): value for name, value in labels}
        form, _, data = fields.get("XYDATA", fields.get("XYPOINTS", "")).partition("\n")
        require(
            content.count("##END=") == 1 and data and not _AFFN.sub("", data).strip(" ,;\t\n"),
            f"{self.name} is a JCAMP-DX file with compressed data, or without exactly one "
            "spectrum; export it as uncompressed JCAMP-DX (AFFN) or as CSV",
        )
        try:
            check_limit(self.name, point_count := int(fields["NPOINTS"]), MAX_COLUMNS, "points")
            lines = [_AFFN.findall(line) for line in data.splitlines()]
            if "++" in form:  # (X++(Y..Y)): each line has one x, then evenly spaced y
                values = np.array([value for line in lines for value in line[1:]], float)
                axis = np.linspace(float(fields["FIRSTX"]), float(fields["LASTX"]), point_count)
            else:
                axis, values = np.concatenate(lines).astype(float).reshape(-1, 2).T
                axis = axis * float(fields.get("XFACTOR", 1))
            self.points = np.column_stack([axis, values * float(fields.get("YFACTOR", 1))])
        except (KeyError, ValueError) as error:
            raise InputError(f"{self.name} is not a valid JCAMP-DX file ({error})") from None
        self.max_rows = len(self.points)

    def iter_records(self) -> Iterator[Record]:
        return ([f"{x:.10g}", f"{y:.12g}"] for x, y in self.points.tolist())
