"""`peft-serve batch`: answer a file in order, going on from what the output holds already."""

from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from serve_app.cli.console import err, plain, progress
from serve_app.endpoint_handler import EndpointHandler
from serve_app.offline.batch_output import BatchOutput, OutputRow
from serve_app.offline.batch_rows import (
    BATCH_COLUMNS,
    BatchAnswers,
    Origin,
    has_other_audio,
    origin_of,
)
from serve_app.offline.data_files import Record, read_records
from serve_app.settings import parse_settings


def answer_file(args: dict[str, Any], data: Path, path: Path) -> int:
    """Returns how many rows of the output are errors."""
    settings = parse_settings(args)
    read = partial(read_records, data, BATCH_COLUMNS, settings.ignores_unknown_keys)
    total = sum(1 for _ in read()) if data.is_file() else None
    records = read()
    records = chain(list(islice(records, 1)), records)  # so that a bad file makes no output
    with closing(BatchOutput(path)) as output:
        done = 0
        origins: set[Origin] = set()
        failed: dict[int, tuple[OutputRow, Record]] = {}
        for row, record in output.rows_so_far(records):
            if "error" in row:
                failed[done] = (row, record)
            elif has_other_audio(row, record, settings):
                raise output.mismatch(f"The recording of line {record.number} has changed")
            else:
                origins.add(origin_of(row, record))
            done += 1

        with EndpointHandler(**args) as handler:
            answers = BatchAnswers(handler.host, handler.settings)
            for origin in origins:
                difference = answers.difference(origin)
                if difference:
                    raise output.mismatch(difference)
            output.drop_a_cut_row()
            errors = _try_again(failed, answers, output)
            for row in progress(answers.answer(records), "Answering", total and total - done):
                output.append(row)
                done += 1
                errors += "error" in row
    advice = " Run it again to try those once more." if errors else ""
    err.print(plain(f"{path} has {done} rows, of which {errors} are errors.{advice}"))
    return errors


def _try_again(
    failed: dict[int, tuple[OutputRow, Record]], answers: BatchAnswers, output: BatchOutput
) -> int:
    """Returns how many fail again."""
    again = dict(zip(failed, answers.answer(record for _, record in failed.values()), strict=True))
    changed = {
        place: row
        for place, row in again.items()
        if "error" not in row or row["input_hash"] != failed[place][0]["input_hash"]
    }
    if changed:
        output.replace(changed)
    return sum("error" in row for row in again.values())
