"""The tasks. Their options come from the settings, where each one names the tasks that take it."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_forge.settings import FLAGS, Settings

SWITCHES = {
    "dry_run": "Show what would be removed, and remove nothing.",
    "json": "Print one JSON document on standard output.",
    "debug": "Show a traceback with an error.",
}
"""The options that are not settings."""
OPERANDS = {
    "path": "A result folder or a wheel.",
    "a": "The result to compare with.",
    "b": "The other result, or a wheel.",
    "model": "A model's folder, or its name on a hub.",
    "url": "The server's address, such as http://127.0.0.1:8000.",
    "file": "A log, or - for standard input.",
}


@dataclass(frozen=True)
class Task:
    summary: str
    module: str
    """In the commands package. Its function, and the one in `render`, have the task's name."""
    operand: str = ""
    """Its name, or those of several with spaces between them."""
    switches: tuple[str, ...] = ()
    passes_on: bool = False
    """Whether it takes vLLM's own options after `--`."""
    for_maintainers: bool = False

    @property
    def operands(self) -> list[str]:
        return self.operand.split()


TASKS = {
    "targets": Task("List what can be built.", "targets"),
    "plan": Task("Show what a build would do and download, without doing it.", "build"),
    "env": Task("Do every download and create the environments, without building.", "build"),
    "build": Task(
        "Build a wheel from source, and publish it once it has passed its checks.", "build"
    ),
    "develop": Task(
        "Make an environment that runs vLLM from your checkout, and compile what you have edited.",
        "develop",
    ),
    "bundle": Task(
        "Write one archive with all that a build needs on a machine without a network.", "bundle"
    ),
    "lock": Task(
        "Write the data file and the locks that list a release of vLLM or of the Ascend plugin.",
        "matrix",
        for_maintainers=True,
    ),
    "containerfile": Task(
        "Write a Containerfile that compiles an Ascend stack in upstream's CANN image.", "image"
    ),
    "audit": Task("Check a result folder or any vLLM wheel without running it.", "check", "path"),
    "smoke": Task("Check a result folder or any vLLM CPU wheel by running it.", "check", "path"),
    "compare": Task(
        "Show what differs between two results. With --model, run both.", "compare", "a b"
    ),
    "rebuild": Task(
        "Build a result again, and say whether its bytes are the same.", "rebuild", "path"
    ),
    "clean": Task(
        "Trim the cache by age or size; by default, of what has gone unused for 30 days.",
        "clean",
        switches=("dry_run",),
    ),
    "doctor": Task("Check this host, and name what to build for it.", "doctor"),
    "install": Task(
        "Make, repair or upgrade an environment that serves with a result.",
        "install",
        "path",
    ),
    "fit": Task(
        "Work out whether a model runs on this host, and its memory, dtype and context.",
        "fit",
        "model",
    ),
    "serve": Task(
        "Run the installed vLLM with the settings that fit. Its own options follow --.",
        "serve",
        "model",
        passes_on=True,
    ),
    "probe": Task("Check a running server, and measure its speed.", "probe", "url"),
    "image": Task(
        "Write a build context for an image that serves with a result, and build it if possible.",
        "image",
        "path",
    ),
    "explain": Task(
        "Name the root cause and its fix in a build, install or server log.", "explain", "file"
    ),
    "matrix": Task(
        "List a release's CI jobs, as GitHub Actions takes them. The filters take * and ?.",
        "matrix",
        for_maintainers=True,
    ),
    "newer": Task(
        "Name the newest releases of vLLM and its plugin that are not listed yet.",
        "matrix",
        for_maintainers=True,
    ),
    "backtest": Task(
        "Patch and configure each vLLM release with only the data of the releases before it.",
        "backtest",
        for_maintainers=True,
    ),
    "index": Task("Add every result under a folder to a static package index.", "index", "path"),
}


def options(task: str) -> dict[str, str]:
    """Each with its help."""
    own = {name: each.help for name, each in FLAGS.items() if task in each.tasks.split()}
    return own | {name: SWITCHES[name] for name in (*TASKS[task].switches, "json", "debug")}


def takes_no_value(option: str) -> bool:
    return option in SWITCHES or Settings.model_fields[option].default is False
