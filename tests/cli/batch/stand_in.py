"""Runs `batch` in this process, against a stand-in for the service."""

import json
from pathlib import Path

from tokenloom import Generation, Model, Output, TokenloomError, Usage
from tokenloom.cli.batch.command import batch

# Written by the first release. Never write them again: every release must continue them.
VERSION_1 = Path(__file__).parents[2] / "data/batch-v1"


class Service:
    def __init__(self):
        self.fingerprint, self.asked, self.faults = "f1", [], {}
        self.options, self.defaults = [], ""

    def list_models(self, **options):
        speech = Model("whisper", 448, 9, "cpu", "float32", True, "w1", speech=True)
        text = Model("m", 64, 1, "cpu", "float32", True, self.fingerprint, defaults=self.defaults)
        return [text, speech]

    def stream(self, prompt, **options):
        yield None

    def generate(self, prompt, seed=None, **options):
        fingerprint = options["fingerprint"].partition("@")[0].removesuffix(f"+{self.defaults}")
        assert (options["priority"], fingerprint) == ("bulk", self.fingerprint)
        self.asked.append(prompt)
        self.options.append(options)
        if code := self.faults.pop(str(prompt), None):
            raise TokenloomError(code, "no worker")
        output = Output(0, f"after {prompt}", [1, 2], "length", [-0.5, -float("inf")])
        return Generation([output], usage=Usage(3, len(self.asked), 2), seed=seed)


def run(*flags, source="in.jsonl", output="out.jsonl"):
    arguments = [source, "--output", output, "--concurrency=1", *flags]
    return batch.main(arguments, standalone_mode=False)


def start(rows, *flags):
    """A new job in place of the stored one. Returns its exit status."""
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("out.jsonl").unlink(missing_ok=True)
    return run(*flags)


def keep_lines(count):
    lines = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(b"".join(lines[:count]))


def written():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def record():
    return json.loads(Path("out.jsonl.job.json").read_text())


def stored():
    return {path.name: path.read_bytes() for path in Path().iterdir()}
