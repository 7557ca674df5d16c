"""Where a model is: in a folder, on Hugging Face or on ModelScope. Their clients keep the files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from vllm_forge.context import Context
from vllm_forge.errors import DownloadError, RequestError
from vllm_forge.models import checkpoint, formats, weight_files
from vllm_forge.models.checkpoint import Checkpoint, Tensor
from vllm_forge.settings import mirrors
from vllm_forge.store import deadline
from vllm_forge.store.download import NETWORK_ADVICE

CONFIG = "config.json"
_OTHER_FORMATS = ["*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "original/*"]
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
CONFIG_SECONDS = 300.0
Answer = TypeVar("Answer")


def hugging_face_variables(ctx: Context) -> dict[str, str]:
    env = {"HF_HUB_OFFLINE": "1"} if ctx.store.offline else {}
    if endpoint := ctx.settings.model_endpoint:
        env["HF_ENDPOINT"] = endpoint
        if any(endpoint == preset["model_endpoint"] for preset in mirrors().values()):
            env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"  # a stranger's mirror gets no token
    return env


def _hugging_face(ctx: Context) -> Any:
    from huggingface_hub import HfApi

    env = hugging_face_variables(ctx)
    token = False if "HF_HUB_DISABLE_IMPLICIT_TOKEN" in env else None
    return HfApi(endpoint=env.get("HF_ENDPOINT"), token=token, library_name="vllm-forge")


def _status(error: BaseException | None) -> int | None:
    """Of the hub's answer, which its client may have wrapped in an error about the network."""
    if error is None:
        return None
    answered: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return answered or getattr(error, "status_code", None) or _status(error.__cause__)


def _not_given(ctx: Context, name: str, error: Exception, access: str) -> DownloadError:
    """`access` says how to get a model that is gated or private."""
    ctx.store.need_network(name)
    if (status := _status(error)) in (401, 403):
        return DownloadError(
            f"The hub refuses {name} ({status}): it may be gated or private.", access
        )
    if status == 429:
        return DownloadError(
            f"The hub limits your requests (429), and did not give {name}.",
            f"Wait a few minutes. {access}",
        )
    if status:
        advice = "Check the name and the hub's address." if status == 404 else "Try again later."
        return DownloadError(f"The hub answered {status} for {name}.", advice)
    return DownloadError(f"Could not get {name}: {error}", NETWORK_ADVICE)


def _from_hugging_face(ctx: Context, name: str, revision: str | None) -> Path:
    from huggingface_hub import errors

    options = {"revision": revision, "local_files_only": ctx.store.offline}
    get = partial(_hugging_face(ctx).hf_hub_download, name, **options)
    access = "Set HF_TOKEN, and accept any terms on the model's page."
    if "HF_HUB_DISABLE_IMPLICIT_TOKEN" in hugging_face_variables(ctx):
        access = f"A mirror gets no token. Try --hub modelscope, or leave out the mirror. {access}"
    try:
        config = Path(get(CONFIG))
        for file in formats.FILES:
            try:
                get(file)
            except (OSError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
                if _status(error) not in (None, 403, 404):  # None, if the config was in the cache
                    raise
                if not _status(error) and not ctx.store.offline:
                    break
        return config
    except errors.GatedRepoError as error:
        raise DownloadError(f"{name} is a gated model.", access) from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        files = []
        with suppress(Exception):  # the classes depend on the client's HTTP library
            files = _hugging_face(ctx).list_repo_files(name, revision=revision)
        weight_files.refuse_other_things(name, files)
        raise DownloadError(
            f"Hugging Face has no model {name} with a {CONFIG}.",
            f"Check the name; for ModelScope, add --hub modelscope. If it is private: {access}",
        ) from error
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise _not_given(ctx, name, error, access) from error


def _headers_on_hugging_face(ctx: Context, name: str, revision: str | None) -> Checkpoint:
    """Only the start of each file is fetched. A model may have no such files."""
    from huggingface_hub import errors

    try:
        found = _hugging_face(ctx).get_safetensors_metadata(name, revision=revision)
    except (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError):
        return Checkpoint({})
    except Exception as error:  # the classes depend on the client's HTTP library
        ctx.reporter.warn(f"could not read the safetensors headers of {name}: {error}")
        return Checkpoint({})
    files = found.files_metadata.values()
    tensors = (item for file in files for item in file.tensors.items())
    return Checkpoint(
        {key: Tensor.model_validate(each, from_attributes=True) for key, each in tensors}
    )


def _from_modelscope(ctx: Context, name: str, revision: str | None, only: list[str] | None) -> Path:
    from modelscope_hub import HubApi, errors

    try:
        return HubApi().download_repo(
            name,
            "model",
            revision=revision,
            allow_patterns=only,
            ignore_patterns=_OTHER_FORMATS,
            local_files_only=ctx.store.offline,
        )
    except errors.NotExistError as error:
        raise DownloadError(
            f"ModelScope has no model {name}.",
            "Its owners' names often differ from Hugging Face's; look the model up there.",
        ) from error
    except (errors.HubError, ValueError) as error:
        raise _not_given(ctx, name, error, "Set MODELSCOPE_API_TOKEN.") from error


def _in_time(get: Callable[[], Answer]) -> Answer:
    """A hub's client waits for as long as a server asks it to, or keeps sending."""
    return deadline.within(CONFIG_SECONDS, "the hub", get)


@dataclass(frozen=True)
class Place:
    name: str
    hub: Literal["folder", "huggingface", "modelscope"]
    config: Path
    revision: str | None

    @property
    def without_weights(self) -> str:
        """The name under which vLLM finds all that describes the model."""
        return self.name if self.hub == "huggingface" else str(self.config.parent)

    def file(self, ctx: Context, name: str) -> Path | None:
        """A small file beside the config, if the model has it and the hub gives it."""
        path = self.config.with_name(name)
        if self.hub == "huggingface" and not (path.is_file() or ctx.store.offline):
            get = partial(_hugging_face(ctx).hf_hub_download, self.name, revision=self.revision)
            with suppress(Exception):  # the classes depend on the client's HTTP library
                path = Path(_in_time(lambda: get(name)))
        return path if path.is_file() else None

    def checkpoint(self, ctx: Context) -> Checkpoint:
        try:
            here = checkpoint.in_folder(self.config.parent)
        except weight_files.Incomplete:
            if self.hub == "folder" or ctx.store.offline:
                raise
            here = checkpoint.from_index(self.config.parent)  # the hub's client gets the rest
        if here.files or self.hub != "huggingface" or ctx.store.offline:
            return here
        ask = partial(_headers_on_hugging_face, ctx, self.name, self.revision)
        there = _in_time(ask)
        return there if there.tensors else here

    def for_vllm(self, ctx: Context) -> str:
        """vLLM downloads from Hugging Face itself, but its lock has no client for ModelScope."""
        if self.hub == "modelscope":
            ctx.reporter.note(f"getting {self.name}")
            return str(_from_modelscope(ctx, self.name, self.revision, None))
        return self.without_weights


def locate(ctx: Context, name: str, revision: str | None = None) -> Place:
    """Of a model on a hub, no weights are downloaded."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    config = path if path.name == CONFIG else path / CONFIG
    names = [each.name for each in config.parent.glob("*")] or [path.name] * path.exists()
    is_weights = re.compile(r"(?!adapter_model|training_args).*\.(safetensors|bin|pt)").fullmatch
    if not (config.is_file() and any(map(is_weights, names))):
        weight_files.refuse_other_things(name, names)
    if config.is_file():
        return Place(name, "folder", config, None)
    if config.is_symlink():
        raise weight_files.dangling(config)
    if path.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII):
        raise RequestError(
            f"{name} is not a model folder: it has no {CONFIG}.",
            "Name such a folder, or a model on a hub, such as owner/model.",
        )
    vllms_own = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    if (ctx.settings.hub or ("modelscope" if vllms_own else "")) != "modelscope":
        config = _in_time(lambda: _from_hugging_face(ctx, name, revision))
        return Place(name, "huggingface", config, revision)
    config = _in_time(lambda: _from_modelscope(ctx, name, revision, _DESCRIPTIONS)) / CONFIG
    if not config.is_file():
        weight_files.refuse_other_things(name, [each.name for each in config.parent.glob("*")])
        raise DownloadError(f"{name} on ModelScope has no {CONFIG}.", "Check the name.")
    return Place(name, "modelscope", config, revision)
