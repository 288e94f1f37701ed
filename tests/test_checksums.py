"""Checksums of data files."""

from hashlib import sha256

from sparsedeploy.checksums import compute_checksums


def test_many_files_get_one_checksum_that_is_independent_of_their_order(tmp_path):
    paths = [tmp_path / f"{index}.csv" for index in range(9)]
    for path in paths:
        path.write_text(path.stem)
    digests = sorted(sha256(path.stem.encode()).hexdigest() for path in paths)
    expected = [("9 files", sha256("\n".join([*digests, ""]).encode()).hexdigest())]
    assert compute_checksums(paths) == compute_checksums(paths[::-1]) == expected
