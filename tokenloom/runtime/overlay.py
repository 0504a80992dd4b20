"""One folder of links that shows an adapter beside its base model, as every role reads it."""

import contextlib
import hashlib
from pathlib import Path

from tokenloom.runtime import model_files
from tokenloom.runtime.adapters import template_of
from tokenloom.runtime.errors import fatal_os_errors


def overlay(adapter: Path, base: Path) -> Path:
    """A tokenizer, a template or generation settings that were saved with the adapter win.

    A tokenizer does not if it would take the base's template away.
    """
    from huggingface_hub.constants import HF_ASSETS_CACHE

    own = {*model_files.ADAPTER_FILES, model_files.GENERATION_CONFIG}
    if template_of(adapter) or not template_of(base):
        own |= model_files.TOKENIZER_FILES
    with fatal_os_errors(f"link {adapter} to its base model in {HF_ASSETS_CACHE}"):
        chosen = {path.name: path for path in adapter.absolute().iterdir() if path.name in own}
        has_tokenizer = chosen.keys() & {model_files.TOKENIZER, "vocab.json"}
        hidden = model_files.TOKENIZER_FILES if has_tokenizer else ()
        files = {p.name: p for p in base.absolute().iterdir() if p.name not in hidden} | chosen
        name = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
        folder = Path(HF_ASSETS_CACHE, "tokenloom", f"{adapter.absolute().name}-{name}")
        folder.mkdir(parents=True, exist_ok=True)
        for link, target in files.items():
            with contextlib.suppress(FileExistsError):
                (folder / link).symlink_to(target)
    return folder
