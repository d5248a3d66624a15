"""What only a whole process shows: imports, signals, pipes, encodings and the cache."""

import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import pytest

import postbayes as pb

pytestmark = pytest.mark.slow
PROGRAM = [sys.executable, "-m", "postbayes"]
FIT = [*PROGRAM, "fit", "speeds.csv", "θ ~ 1", "--seed", "1"]
PRINT = "from postbayes._cli import console, process; process.Process().run(lambda: console.show('result'))"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="It needs POSIX signals and pipes.")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """The arguments of `subprocess` for a folder with a table and a cache of its own."""
    folder = tmp_path_factory.mktemp("process")
    pb.datasets.load("newcomb").rename(columns={"time": "θ"}).to_csv(folder / "speeds.csv", index=False)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    return {
        "cwd": folder,
        "env": variables | {"POSTBAYES_CACHE": str(folder / "cache"), "PYTHONIOENCODING": "ascii"},
    }


@pytest.mark.parametrize(
    ("words", "expected"), [(["fit", "--help"], "--update"), (["--version"], version("postbayes"))]
)
def test_help_loads_nothing_heavy(place, words, expected):
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **place)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert expected in done.stdout
    assert "cyclopts" in imported
    assert not imported & {"jax", "pandas", "numpy", "matplotlib"}


def test_a_second_run_reads_the_cache_and_mends_a_damaged_entry(place):
    first = subprocess.run(FIT, capture_output=True, text=True, check=True, **place)
    assert r"\u03b8 ~ 1" in first.stdout
    damaged, *whole = sorted((place["cwd"] / "cache").iterdir(), key=lambda path: path.stat().st_size)
    written = {path: path.stat().st_mtime_ns for path in whole if path.name[:-71] != damaged.name[:-71]}
    damaged.write_bytes(damaged.read_bytes()[:100])

    second = subprocess.run(FIT, capture_output=True, text=True, check=True, **place)
    assert (second.stdout, second.stderr) == (first.stdout, first.stderr)
    assert not damaged.exists() or damaged.stat().st_size > 100
    assert written
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert set((place["cwd"] / "cache").iterdir()) <= {damaged, *whole}


@posix_only
@pytest.mark.parametrize("command", [[sys.executable, "-c", PRINT], [*PROGRAM, "--help"]])
def test_a_closed_pipe_is_quiet(place, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, **place)
    os.close(writer)
    assert done.stderr == ""
    assert done.returncode != 0


@posix_only
def test_an_interrupt_exits_with_130_and_no_traceback(place, tmp_path):
    # A shell starts its background jobs with the signal ignored.
    program = "import signal, postbayes._cli as c; signal.signal(signal.SIGINT, signal.SIG_DFL); c.main()"
    settings = place | {"env": place["env"] | {"POSTBAYES_CACHE": str(tmp_path / "cache")}}
    with subprocess.Popen(
        [sys.executable, "-c", program, *FIT[3:], "--engine", "nuts", "--draws", "4000000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **settings,
    ) as process:
        while process.poll() is None and not any(tmp_path.glob("cache/*")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"")
    assert process.returncode == 130
