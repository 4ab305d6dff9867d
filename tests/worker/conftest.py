import pytest

from trainmark.worker.host import cards, files


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))  # no real nvidia-smi
    for name in (*cards._VISIBLE, *cards._ALLOCATED):
        monkeypatch.delenv(name, raising=False)

    def write(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write
