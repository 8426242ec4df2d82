import pytest

from nodewise.analysis.config_review import review
from nodewise.engines.importer.import_script import import_script


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def imported(text, *arguments, name="job.sh", **options):
        (tmp_path / name).write_text(text)
        found = import_script(tmp_path / name, review, arguments, **options)
        found.fates["text"] = text
        return found

    return imported
