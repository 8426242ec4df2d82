"""`python -m nodewise.data.rewards.worker`: scores answers, a JSON line in and one out.

The first line lists the rewards, and its reply says whether they loaded.
"""

import asyncio
import functools
import inspect
import json
import linecache
import math
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nodewise.core.process_signals import die_with_parent, ignore_stop_signals
from nodewise.data.rewards import graders

Reply = dict[str, Any]
Function = Callable[[str, dict[str, Any]], Reply]
_FILES: set[str] = set()


def _load(name: str, file: str | None, source: str | None) -> Function:
    if file is not None and source is not None:
        return _users(getattr(_module(file, source), name))
    if name == "format":
        return lambda completion, _: {"value": float(graders.is_well_formed(completion))}

    def grade(completion: str, columns: dict[str, Any]) -> Reply:
        if not isinstance(reference := columns.get("ground_truth"), str):
            raise ValueError("the row has no reference answer")
        found = graders.GRADERS[name](completion, reference)
        return {"value": float(found.correct), "marked": found.marked, "parsed": found.parsed}

    # So that imports do not count against the first answer's deadline.
    grade("1", {"ground_truth": "1"})
    return grade


@functools.cache
def _module(file: str, source: str) -> types.ModuleType:
    """From the text as it was submitted. The file itself may have changed, or be gone."""
    module = types.ModuleType(f"reward_{len(_FILES)}")
    sys.modules[module.__name__], module.__file__ = module, file
    _FILES.add(file)
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.path.append(str(Path(file).parent))
    exec(compile(source, file, "exec"), vars(module))
    return module


def _users(given: Any) -> Function:
    function: Any = given() if inspect.isclass(given) else given
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    first = next(iter(parameters), None)

    def call(completion: str, columns: dict[str, Any]) -> Reply:
        cells = {name: cell for name, cell in columns.items() if takes_all or name in parameters}
        lists = {name: [cell] for name, cell in cells.items()}
        if "solution_str" in parameters:
            # verl's form: one answer and its row's cells, for a number or a `score`.
            absent = dict.fromkeys({"data_source", "extra_info"} & parameters.keys())
            found = function(**absent | cells | {"solution_str": completion})
            found = [found.get("score", math.nan) if isinstance(found, dict) else found]
        elif "completions" in parameters:
            found = function(**lists | {"completions": [completion]})
        else:
            found = function([completion], **{n: v for n, v in lists.items() if n != first})
        if inspect.iscoroutine(found):
            found = asyncio.run(found)
        try:
            (value,) = found
            value = 0.0 if value is None else float(value)
        except (TypeError, ValueError):
            value = math.nan
        if isinstance(found, str) or not math.isfinite(value):
            raise ValueError(f"it must return a number for each completion, not {found!r:.80}")
        return {"value": value}

    return call


def _failure(error: BaseException) -> Reply:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename in _FILES]
    where = f" ({theirs[-1].filename}:{theirs[-1].lineno})" if theirs else ""
    return {"error": f"{type(error).__name__}: {error!s:.300}{where}"}


def main() -> None:
    die_with_parent()
    ignore_stop_signals()
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    # A reward may print, or run programs that read, without disturbing the two channels.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        functions = [_load(*reward) for reward in json.loads(requests.readline())]
    except (Exception, SystemExit) as error:
        print(json.dumps(_failure(error)), file=replies)
        return
    print("{}", file=replies)
    for line in requests:
        number, completion, columns = json.loads(line)
        try:
            reply = functions[number](completion, columns)
        except (Exception, SystemExit) as error:
            reply = _failure(error)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
