"""Small notebooks made for a test, and lessons with their exercises' stubs appended."""

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from nbgrader.preprocessors import ClearSolutions

PARAMETERS = (
    'size = "quick"\ndevice = "auto"\nrate = 0.5\nflag = True\nnote = ""\ntext_model = "big"'
)
START = (
    "from causalnb.course.scoreboard import start_lesson\nboard = start_lesson(size, full_only='x')"
)


def write_lesson(path, *cells):
    parameters = new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})
    cells = [cell if isinstance(cell, dict) else new_code_cell(cell) for cell in cells]
    nbformat.write(new_notebook(cells=[new_markdown_cell("# A title"), parameters, *cells]), path)
    return str(path)


def exercises(notebook):
    """Each solution cell with the check that follows it."""
    marked = [cell for cell in notebook.cells if "nbgrader" in cell.metadata]
    return list(zip(marked[::2], marked[1::2], strict=True))


def with_stubs(path):
    """The lesson, and then each exercise again as nbgrader would give it out, expected to fail."""
    notebook = nbformat.read(path, 4)
    student, _ = ClearSolutions().preprocess(nbformat.read(path, 4), {})
    for stub, check in exercises(student):
        source = (
            f"import pytest\nwith pytest.raises(NotImplementedError):\n    exec({check.source!r})"
        )
        notebook.cells += [new_code_cell(stub.source), new_code_cell(source)]
    return notebook
