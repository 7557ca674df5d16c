import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_forge import settings
from vllm_forge.errors import RequestError
from vllm_forge.network import indexes

FILE = Path("vllm-forge.toml")


def test_flags_beat_variables_which_beat_the_file(monkeypatch):
    FILE.write_text('jobs = 1\nisa = "avx2"\nenv = "conda"\nrequire_smoke = true\n')
    monkeypatch.setenv("VLLM_FORGE_JOBS", "2")
    monkeypatch.setenv("VLLM_FORGE_ISA", "avx512")
    monkeypatch.setenv("VLLM_FORGE_ENV", "")
    loaded = settings.load({"jobs": "3", "isa": None, "require_smoke": False})
    assert (loaded.jobs, loaded.isa, loaded.env) == (3, "avx512", "conda")
    assert loaded.require_smoke


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbfjobs = 4\r\n# \xe4\xb8\xad\r\n", b"jobs = 4"])
def test_a_file_as_editors_save_it(saved):
    FILE.write_bytes(saved)
    assert settings.load({}).jobs == 4


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (b"jbos = 4", "`jbos` in vllm-forge.toml is not a setting"),
        (b"jobs = \n", "line 1"),
        (b"python = 3.12", "`python` in vllm-forge.toml"),
        (b"schema_version = 2", "schema_version"),
        ("jobs = 4".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(saved, named):
    FILE.write_bytes(saved)
    with pytest.raises(RequestError, match=named):
        settings.load({})


def test_a_bad_variable_is_named_without_its_value(monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", "ftp://me:s3cret@mirror")
    with pytest.raises(RequestError, match="VLLM_FORGE_INDEX_URL") as raised:
        settings.load({})
    assert "s3cret" not in raised.value.message + raised.value.advice


def test_any_file_loads_or_is_refused():
    values = st.sampled_from(["1", "-1", "true", '"x"', '""', "[1]", "{}", '"http://["', '"~x"'])
    line = st.builds(
        "{} = {}".format, st.sampled_from(list(settings.Settings.model_fields)), values
    )

    @given(st.lists(line | st.text(max_size=8), max_size=3))
    def check(lines):
        FILE.write_text("\n".join(lines), encoding="utf-8")
        try:
            assert settings.load({}).cache.is_absolute()
        except RequestError as error:
            assert FILE.name in error.message

    check()


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "CONDA", "XDG_")) or name.endswith(("_URL", "_CHANNEL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


def test_the_main_index_follows_our_setting_then_pip_then_uv(home, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    home(".config/uv/uv.toml", '[[index]]\nurl = "http://uv/simple"\ndefault = true\n')
    assert indexes.main_index(settings.load({})) == "http://uv/simple"
    monkeypatch.delenv("PIP_CONFIG_FILE")
    home(".config/pip/pip.conf", "[global]\nindex-url = http://a%40b@pip/simple\n")
    assert indexes.main_index(settings.load({})) == "http://a%40b@pip/simple"
    monkeypatch.setenv("PIP_INDEX_URL", "http://variable/simple")
    assert indexes.main_index(settings.load({})) == "http://variable/simple"
    assert indexes.main_index(settings.load({"index_url": "http://ours"})) == "http://ours"


def test_the_conda_channel_follows_condarc(home):
    home(".condarc", "custom_channels:\n  conda-forge: http://mirror/cloud/\n")
    assert indexes.conda_channel(settings.load({})) == "http://mirror/cloud/conda-forge"
    home(".condarc", "- not a mapping")
    with pytest.raises(RequestError, match=r"\.condarc"):
        indexes.conda_channel(settings.load({}))


def test_a_kubernetes_service_with_our_name_or_vllms_changes_nothing(monkeypatch):
    before = settings.variables()
    for name in ("VLLM", "VLLM_FORGE", "VLLM_FORGE_CANARY"):
        links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
        links |= {"PORT": "tcp://10.0.0.1:80", "PORT_80_TCP": "tcp://10.0.0.1:80"}
        links |= {"PORT_80_TCP_PROTO": "tcp", "PORT_80_TCP_PORT": "80", "PORT_9_UDP_ADDR": "::1"}
        for ending, value in links.items():
            monkeypatch.setenv(f"{name}_{ending}", value)
    assert (settings.load({}).port, settings.variables()) == (8000, before)
    monkeypatch.setenv("VLLM_FORGE_PORT", "81")
    assert settings.load({}).port == 81
