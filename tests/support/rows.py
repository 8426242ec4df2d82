from nodewise.data.formats import rows_of
from nodewise.data.readers import read_records


def read_rows(paths, method, columns=None, tags=None):
    for path in paths:
        for record in read_records(path):
            yield from rows_of(record, method, columns or {}, tags or {})
