"""A local repository that has pull requests as GitHub keeps them."""

from support import tiny_vllm
from support.sources import git


class Upstream:
    def __init__(self, folder, release):
        """`folder` holds the source of that release."""
        self.folder = folder
        self.git("init", "-q", "-b", "main")
        self.commit({}, "The release")
        self.git("tag", f"v{release}")

    def git(self, *words):
        return git(self.folder, *words)

    def commit(self, changes, subject="A change"):
        """A change is a file's new text, a function of its old text, or None to delete it."""
        for name, change in changes.items():
            path = self.folder / name
            if change is None:
                path.unlink()
            elif isinstance(change, bytes):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(change)
            else:
                tiny_vllm.write(
                    self.folder, {name: change(path.read_text()) if callable(change) else change}
                )
        self.git("add", "--all", "--force")
        self.git("commit", "-qm", subject)
        return self.git("rev-parse", "HEAD")

    def pull_request(self, number, *commits, start="main"):
        self.git("checkout", "-q", "--detach", start)
        head = [self.commit(changes) for changes in commits][-1]
        self.git("update-ref", f"refs/pull/{number}/head", head)
        self.git("checkout", "-q", "main")
        return head

    def merge(self, number, *, squash):
        self.git(
            "merge",
            "-q",
            "--squash" if squash else "--no-ff",
            "--no-commit",
            f"refs/pull/{number}/head",
        )
        self.commit({}, f"A fix (#{number})" if squash else f"Merge pull request #{number}")


def replacing(old, new):
    def change(text):
        assert old in text
        return text.replace(old, new, 1)

    return change
