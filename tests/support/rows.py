from nodewise.core.config.methods.registry import METHODS
from nodewise.data.formats.detect import rows_of
from nodewise.data.readers.records import read_records


def read_rows(paths, method, columns=None, tags=None):
    for path in paths:
        for record in read_records(path):
            yield from rows_of(record, METHODS[method].rows, columns or {}, tags or {})
