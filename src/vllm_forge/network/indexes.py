"""Package addresses: our settings, then the user's pip, uv and conda settings, then defaults.

None of the three offers a public API that reads its settings, so their search order is here.
"""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli
import yaml

from vllm_forge.errors import RequestError
from vllm_forge.redaction import learn
from vllm_forge.settings import Settings

TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
CHANNEL = "conda-forge"


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    try:
        yield path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    except (OSError, ValueError, AttributeError, configparser.Error, yaml.YAMLError) as error:
        # The parser's own words are left out, since they can quote a line with a password.
        raise RequestError(
            f"Cannot read {path} ({type(error).__name__}).",
            "Correct that file, or set VLLM_FORGE_INDEX_URL and VLLM_FORGE_CONDA_CHANNEL.",
        ) from None


def _config_folders() -> list[Path]:
    """The XDG folders, the user's first."""
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [Path(user), *map(Path, system)]


def pip_setting(name: str) -> str | None:
    """`name` is as in pip.conf, such as index-url."""
    if value := os.environ.get("PIP_" + name.upper().replace("-", "_")):
        return value
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return None
    user, *system = (folder / "pip/pip.conf" for folder in _config_folders())
    personal = [] if named and Path(named).exists() else [Path.home() / ".pip/pip.conf", user]
    files = [*system, Path("/etc/pip.conf"), *personal, Path(sys.prefix, "pip.conf")]
    config = configparser.RawConfigParser()
    for path in [*files, *([Path(named)] if named else [])]:  # as in pip, a later file wins
        with _reading(path) as text:
            config.read_string(text)
    for section in ("install", "global"):
        for key in (name, name.replace("-", "_")):
            if value := config.get(section, key, fallback=None):
                return value
    return None


def _uv_index() -> str | None:
    if url := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return url
    named = os.environ.get("UV_CONFIG_FILE")
    found = [Path("uv.toml"), *(f / "uv/uv.toml" for f in [*_config_folders(), Path("/etc")])]
    for path in [Path(named)] if named else found:
        with _reading(path) as text:
            config = tomli.loads(text)
            defaults = [item.get("url") for item in config.get("index", []) if item.get("default")]
            for url in (*defaults, config.get("index-url"), config.get("pip", {}).get("index-url")):
                if url:
                    return str(url)
    return None


def _condarc_channel() -> str | None:
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS"):
        return f"{alias.rstrip('/')}/{CHANNEL}"
    named = [Path(os.environ["CONDARC"])] if os.environ.get("CONDARC") else []
    home = Path.home()
    for path in (*named, home / ".condarc", home / ".conda/.condarc", Path("/etc/conda/.condarc")):
        with _reading(path) as text:
            config = yaml.safe_load(text) or {}
            base = (config.get("custom_channels") or {}).get(CHANNEL) or config.get("channel_alias")
            if base:
                return f"{base.rstrip('/')}/{CHANNEL}"
    return None


def main_index(settings: Settings) -> str:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT

    chosen = settings.index_url or pip_setting("index-url") or _uv_index()
    return learn(chosen or PYPI_SIMPLE_ENDPOINT)


def conda_channel(settings: Settings) -> str:
    if url := settings.conda_channel or _condarc_channel():
        return learn(url).rstrip("/")
    from rattler import Channel

    return Channel(CHANNEL).base_url.rstrip("/")
