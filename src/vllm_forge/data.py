"""Where the shipped data folders are: inside the installed package, or atop a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parents[1]

MATRIX = _ROOT / "build_matrix"
LOCKS = MATRIX / "locks"
PATCHES = _ROOT / "patches"
RECIPES = _ROOT / "recipes"
