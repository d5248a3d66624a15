"""Run the speed benchmarks, and write their output into the manual's performance page.

    python benchmarks/run.py [word ...]

The page lists them: each `<!-- benchmark: COMMAND -->` is followed by what that command printed, up to
`<!-- end -->`. With words, only the commands that hold one of them are run. Use an idle machine.
"""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "performance.md"
SECTION = re.compile(r"<!-- benchmark: (.+?) -->\n.*?<!-- end -->", re.DOTALL)
PACKAGES = (
    "jax",
    "numpy",
    "pandas",
    "numpyro",
    "nutpie",
    "pymc",
    "statsmodels",
    "scikit-learn",
    "dynamax",
    "filterpy",
)


def machine() -> str:
    """The hardware and the versions."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    processor = named[1] if named else platform.processor()
    return (
        f"On {os.cpu_count()} cores of an {processor}, with Python {platform.python_version()}, {versions}."
    )


def output(command: str) -> str:
    """What a benchmark prints, with no compiled code from disk. It fails if the answers disagree."""
    script, *arguments = command.split()
    plain = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    done = subprocess.run(
        [sys.executable, FOLDER / script, *arguments],
        env=plain,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    text = done.stdout.strip()
    return text if "|---" in text or "| ---" in text else f"```text\n{text}\n```"


def write(command: str, text: str) -> None:
    def section(found: re.Match[str]) -> str:
        return f"<!-- benchmark: {command} -->\n\n{text}\n\n<!-- end -->" if found[1] == command else found[0]

    PAGE.write_text(SECTION.sub(section, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    write("machine", machine())
    for command in SECTION.findall(PAGE.read_text("utf-8")):
        if command != "machine" and any(word in command for word in sys.argv[1:] or [""]):
            print(f"== {command}", flush=True)
            write(command, text := f"{output(command)}\n\n`python benchmarks/{command}`")
            print(text, flush=True)
