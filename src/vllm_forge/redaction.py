"""The secrets that this run knows of, and text without them.

Code passes addresses around whole. `redact` is applied where text leaves the process: in
cli/streams.py, in the log and in a check's reason.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

_MASK = "***"
_HOST = re.compile(
    r"(?<!\.git)@(?:(?:[\w-]+\.)+[a-zA-Z]{2,}|\d+(?:\.\d+){3}|\[[\w:.%]+\]|localhost|[\w.-]+:\d+)"
    r"(?![\w@%-]|\.\w)"
)
"""An @ before what can only be a host."""
_BARE_HOST = re.compile(r"(?<!\.git)@[\w.-]+/")
_IN_TEXT = re.compile(r'(?<=://)(?:(?!://)[^\s"<>])+')
_IN_VALUE = re.compile(r"(?<=://)(?:(?![\s,|]\w[\w+]*://).)+")
_CONDA_TOKEN = re.compile(r"(?<=/t/)[\w%.=~-]+(?=/|$)")
_WEB_ADDRESS = re.compile(r"https?://\S+")
_BY_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|\bhf_[A-Za-z0-9]{30,}|\bms-[0-9a-f]{8}-[0-9a-f-]{27}\b"
)
_PARAMETER = re.compile(
    r"(?i)([?&][\w-]{0,30}(?:token|signature|sig|key|password)=|\|bearer-token=)([^\s&|\"'\\)]+)"
)
_SECRET_NAME = re.compile(r"(?i)(?:^|[-_])(?:token|password|secret|api[-_]key)$")
_BEFORE_A_KEY = ("Bearer ", "-key ", "-key=", "_key': ['", "_KEY=", "-token ", "-token=", "_TOKEN=")
_LONG = 16

_known: frozenset[tuple[str, str, str]] = frozenset()
"""Each secret, between the patterns that must stand before and after it."""


def _login(rest: str) -> str:
    """Of an address after its ://. People leave /, @ and spaces in a password unencoded."""
    authority = rest.partition("/")[0]
    plain = authority.rpartition("@")[0]
    if ":" not in authority or authority.startswith("["):
        return plain
    if ends := [found.start() for found in _HOST.finditer(rest)]:
        return max(rest[: ends[-1]], plain, key=len)
    if re.fullmatch(r"[\w.-]+:\d+", authority):
        return ""
    if ends := [found.start() for found in _BARE_HOST.finditer(rest)]:
        return rest[: ends[-1]]
    return plain or rest.rpartition("@")[0]


def refuse_raw_login(url: str) -> None:
    """Or a client would take a part of the password for the host, and send the rest there."""
    login = _login(url.partition("://")[2])
    if re.search("[/?#]", login) and not re.match(r"[\w.-]+:\d+/", login):  # that is a port
        raise ValueError("In a password, write / as %2F, ? as %3F and # as %23")


def _add(secret: str, before: str = "", after: str = "") -> None:
    global _known
    if secret.strip("* "):
        _known |= {(before and f"(?<={re.escape(before)})", secret, after)}


def _add_anywhere(secret: str) -> None:
    """Unless it could be a word or a number of other text, which hiding it would garble."""
    global _known
    if len(secret) >= _LONG:
        _add(secret)
    elif len(secret) >= 6 and not re.fullmatch(r"[A-Za-z_-]+|[\d.]+", secret):
        _known |= {("(?<![A-Za-z0-9])", secret, "(?![A-Za-z0-9])")}


def _learn_login(login: str) -> None:
    user, _, password = login.partition(":")
    _add(login, "://", "(?=@)")
    _add(password, ":", "(?=@)")
    if len(user) >= 20:  # a token in the place of a name
        _add(user)
    if password:
        pair = unquote(login).encode(errors="surrogateescape")
        _add(base64.b64encode(pair).decode(), "Basic ")
    # A parser that ends the host or the login too early reports the password in parts.
    cuts = [found.start() for found in re.finditer(r"[/?#@\[\]\\ ]", password)]
    for head in (password, *(password[:cut] for cut in cuts)):
        _add(head, f"{user}:", r"(?!\w)")
        _add_anywhere(head)
    for part in re.split(r"[/?#@\[\]\\ ]", password) if cuts else ():
        _add(part, "'", "(?=')")
    for cut in cuts:
        _add_anywhere(password[cut + 1 :])
        _add(password[cut + 1 :], password[cut], "(?=@)")


def learn_key(key: str) -> None:
    _add_anywhere(key := key.strip())
    for before in _BEFORE_A_KEY:
        _add(key, before, r"(?![\w-])")


def learn(value: str) -> str:
    """Take note of the secrets of any address in a setting's value, and return that value."""
    for rest in _IN_VALUE.findall(value):
        if login := _login(rest):
            _learn_login(login)
        if re.search(r"https?://", value):
            for token in _CONDA_TOKEN.findall(rest):
                _add(token, "/t/", r"(?![\w-])")
                if len(token) >= _LONG:
                    _add(token)
    return value


def learn_proxy(value: str) -> str:
    """Its scheme is often left out."""
    learn(value if "://" in value else f"http://{value}")
    return value


def learn_from_process(words: Sequence[str], variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if _SECRET_NAME.search(name):
            learn_key(value)
        (learn_proxy if name.lower().endswith("_proxy") else learn)(value)
    option, passed_on = "", False
    for word in words:
        passed_on, value = passed_on or word == "--", word
        if word.startswith("-"):
            option, _, value = word.partition("=")
        if _SECRET_NAME.search(option):
            learn_key(value)
        learn(value)
        if value and not passed_on:  # vLLM's own --api-key takes several
            option = ""


def _spellings(character: str) -> str:
    """As it is, percent-encoded, and as Python, JSON and a shell quote it."""
    if character.isascii() and character.isalnum():
        return character
    encoded = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="surrogateescape"))
    others = {" ": r"|\+", "'": "|'\"'\"'"}.get(character, "")
    return rf"(?:(?i:{encoded})|\\u{ord(character):04x}{others}|\\{{0,7}}{re.escape(character)})"


@lru_cache(maxsize=1)
def _pattern(known: frozenset[tuple[str, str, str]]) -> re.Pattern[str]:
    forms = {
        (len(form), before + "".join(map(_spellings, form)) + after)
        for before, secret, after in known
        for form in (secret, unquote(secret))
    }
    return re.compile("|".join(form for _, form in sorted(forms, reverse=True)) or "(?!)")


def _masked_login(found: re.Match[str]) -> str:
    login = _login(found[0])
    return _MASK + found[0][len(login) :] if login else found[0]


def redact(text: str) -> str:
    """Hide the known secrets, and whatever has the place or the shape of one."""
    text = _IN_TEXT.sub(_masked_login, _pattern(_known).sub(_MASK, text))
    text = _WEB_ADDRESS.sub(lambda found: _CONDA_TOKEN.sub(_MASK, found[0]), text)
    return _PARAMETER.sub(rf"\1{_MASK}", _BY_SHAPE.sub(_MASK, text))


def redact_values(value: Any) -> Any:
    """For data that is yet to be encoded. Its keys and its shape stay as they are."""
    if isinstance(value, Mapping):
        return {key: redact_values(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def public_address(url: str) -> str:
    """Without its login, its token and its query. A short name after /t/ is only a folder."""
    scheme, _, rest = url.partition("://")
    rest = re.split("[?#]", rest.removeprefix(_login(rest) + "@"))[0]
    return f"{scheme}://" + re.sub(rf"/t/[^/]{{{_LONG},}}", "", rest)
