"""Prints the lines of code and of prose in each section of hab.py, and fails above the budget.

Prose is comments and docstrings. A line of code with a comment at its end counts as both, and a
blank line counts as neither.
"""

import ast
import collections
import io
import sys
import tokenize
from pathlib import Path

BUDGET = 7800
BANNER = "# == "


def count(source):
    """The lines of code and the lines of prose, each by section."""
    statements = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr))
    texts = (node for node in statements if isinstance(getattr(node.value, "value", None), str))
    docstrings = {n for node in texts for n in range(node.lineno, node.end_lineno + 1)}
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
    code, prose, section = collections.Counter(), collections.Counter(), "(top)"
    for n, line in enumerate(map(str.strip, source.split("\n")), 1):
        if line.startswith(BANNER):
            section = line.strip("#= ")
        if line:
            code[section] += n not in docstrings and line != comments.get(n)
            prose[section] += n in docstrings or n in comments
    return code, prose


if __name__ == "__main__":
    path = sys.argv[1] if sys.argv[1:] else Path(__file__).resolve().parent.parent / "hab.py"
    code, prose = count(Path(path).read_text(encoding="utf-8"))
    total = sum(code.values())
    print(f"{'':16}{'code':>7}{'prose':>7}")
    for section in code:
        print(f"{section:16}{code[section]:7,}{prose[section]:7,}")
    print(f"{'In all':16}{total:7,}{sum(prose.values()):7,}")
    if total > BUDGET:
        sys.exit(f"hab.py has {total - BUDGET:,} lines of code more than its budget of {BUDGET:,}.")
