"""Runs the speed benchmarks, or those named, and puts their tables in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PAGE = FOLDER.parent / "nbs" / "guide" / "measurements.md"
THREADS = [f"{pool}_NUM_THREADS" for pool in ("OMP", "OPENBLAS", "MKL", "RAYON")]


def with_section(page: str, script: str, printed: str) -> str:
    """The page, with what the script printed in place of its earlier section."""
    speed, heading, rest = page.partition("## Coverage")
    opening, *sections = re.split(r"(?m)^(?=### )", speed)
    source = f"From `benchmarks/{script}`."
    title, _, body = printed[printed.index("### ") :].strip().partition("\n\n")
    place = next((i for i, text in enumerate(sections) if source in text), len(sections))
    sections[place : place + 1] = [f"{title}\n\n{source} {body}\n\n"]
    return "".join([opening, *sections, heading, rest])


def main(names: list[str]) -> str | None:
    scripts = [FOLDER / f"{name}_speed.py" for name in names] or sorted(FOLDER.glob("*_speed.py"))
    environment, failed = os.environ | dict.fromkeys(THREADS, "1"), []
    for script in scripts:
        command, printed = [sys.executable, script], ""
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as run:
            for line in run.stdout:
                print(line, end="", flush=True)
                printed += line
        if run.returncode:
            failed.append(script.name)
        else:
            page = with_section(PAGE.read_text(encoding="utf-8"), script.name, printed)
            PAGE.write_text(page, encoding="utf-8")
    return f"These failed, and keep their old figures: {', '.join(failed)}." if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
