"""Where the shipped data folders are: inside the installed package, or atop a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (_PACKAGE / "_data").is_dir()
_ROOT = _PACKAGE.parents[1] if IN_CHECKOUT else _PACKAGE / "_data"

MATRIX = _ROOT / "build_matrix"
LOCKS = MATRIX / "locks"
PATCHES = _ROOT / "patches"
RECIPES = _ROOT / "recipes"
