import io
import json
import sys
from typing import NamedTuple

import pytest

import postbayes as pb
from postbayes._cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=lambda token: pytest.fail(f"{token} is not JSON"))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in a folder that holds phones.csv. `stdin` is text or a binary stream."""
    monkeypatch.chdir(tmp_path)
    pb.datasets.load("phones").to_csv("phones.csv", index=False)

    def command(*words, stdin=""):
        stream = io.BytesIO(stdin.encode()) if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        code = main([str(word) for word in words])
        return Result(code, *capsys.readouterr())

    return command
