"""Makes any runner act as a GPU's does, with a step under way while the next is planned."""

from dataclasses import replace

from tokenloom_model.scheduling.plan import Runner


class Overlapping(Runner):
    """It sees a chunk's tokens and blocks only at `start`, and its query only at `read`."""

    overlaps = True

    def __init__(self, runner):
        self.inner, self.log = runner, []
        self.placeholders = 0  # How many tokens were not known when their step started.
        self._drawn = {}
        self.answer_drafts, self.redo = runner.answer_drafts, runner.redo

    def run(self, step):
        self.start(step)
        return self.read(step)()

    def start(self, step):
        self.log.append("start")
        self.placeholders += sum(chunk.tokens[chunk.end - 1] < 0 for chunk in step.chunks)
        self._sent = [
            chunk._replace(
                tokens=[self._drawn[~token] if token < 0 else token for token in chunk.tokens],
                blocks=chunk.blocks[:],
            )
            for chunk in step.chunks
        ]

    def read(self, step):
        pairs = zip(self._sent, step.chunks, strict=True)
        chunks = [sent._replace(query=chunk.query) for sent, chunk in pairs]
        outputs = self.inner.run(replace(step, chunks=chunks))
        self._drawn = {n: o.choices[0].token if o.choices else 0 for n, o in enumerate(outputs)}
        return lambda: self.log.append("wait") or outputs
