"""One rank's metrics_rank{r}.jsonl as a NumPy record array. A large job has millions of such lines."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy
import pyarrow
import pyarrow.json
from numpy.typing import NDArray

from ddp_lab.analysis.runs import is_number
from ddp_lab.core.runs.files import parse_lines, read_blocks
from ddp_lab.core.runs.folder import RankFiles

StepTable = NDArray[Any]  # a record a step, of floats; NaN for what a line lacks
_FLAGS = ("warmup", "skipped")


def read_table(files: RankFiles, fields: Sequence[str]) -> StepTable:
    """`step`, `step_time_ms` and `fields` of the timed steps, in order. Of a step that is there twice, the later."""
    record = numpy.dtype([(name, float) for name in dict.fromkeys(("step", "step_time_ms", *fields))])
    table = numpy.concatenate([numpy.empty(0, record), *(_parse(block, record) for block in read_blocks(files.steps))])
    values = table.view(float)
    values[numpy.isinf(values)] = numpy.nan
    is_timed = (table["step"] == numpy.floor(table["step"])) & ~numpy.isnan(table["step_time_ms"])
    if is_timed.all() and (numpy.diff(table["step"]) > 0).all():
        return table
    latest_first = table[is_timed][::-1]
    return latest_first[numpy.unique(latest_first["step"], return_index=True)[1]]


def _parse(block: bytes, record: numpy.dtype[Any]) -> StepTable:
    """Arrow's parser is three times as fast as Python's, but refuses a whole block for one damaged line."""
    names = record.names or ()
    if block.startswith(b"{"):  # Arrow crashes on a block that begins with `null`
        schema = pyarrow.schema((name, pyarrow.bool_() if name in _FLAGS else pyarrow.float64()) for name in names)
        with contextlib.suppress(pyarrow.ArrowInvalid):
            columns = pyarrow.json.read_json(
                pyarrow.BufferReader(block),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
            )
            (batch,) = columns.cast(pyarrow.schema((name, pyarrow.float64()) for name in names)).to_batches()
            return batch.to_tensor(null_to_nan=True).to_numpy().flatten().view(record)  # a column's would load pandas
    lines = (line for line in parse_lines(block) if isinstance(line, dict))
    rows = [tuple(line[name] if is_number(line.get(name)) else math.nan for name in names) for line in lines]
    return numpy.array(rows, record)
