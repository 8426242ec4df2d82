import pytest

from nodewise.workflow.submit.resume import load_config


@pytest.fixture
def load(tmp_path):
    def load(*texts, sets=()):
        files = [tmp_path / f"{number}.yaml" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(files, sets)

    return load
