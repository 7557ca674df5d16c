"""Download a model with Hugging Face's client, under the user's own settings for it."""

from pathlib import Path

from forge_report import arguments
from huggingface_hub import snapshot_download

WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]

if __name__ == "__main__":
    given = arguments()
    folder = snapshot_download(given["name"], allow_patterns=WANTED, ignore_patterns=["*/*"])
    Path(given["answer"]).write_text(folder, encoding="utf-8")
