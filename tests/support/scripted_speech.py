"""A gateway whose transcriptions are written by the test."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from tokenloom.v1 import generation_pb2, generation_pb2_grpc
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom.v1 import transcription_pb2_grpc as stubs


def segment(text, start, seconds_a_word=0.4, **fields):
    """The fields of a segment whose words follow one another without a pause."""
    times = [round(start + index * seconds_a_word, 3) for index in range(len(text.split()) + 1)]
    words = [
        {"text": f" {word}", "start": times[index], "end": times[index + 1], "probability": 1}
        for index, word in enumerate(text.split())
    ]
    return {"text": f" {text}", "start": start, "end": times[-1], "words": words, **fields}


class Script(stubs.TranscriptionServiceServicer, generation_pb2_grpc.GenerationServiceServicer):
    """Gives each call the next list of answers, and breaks a call whose last one has no usage.

    A function among the answers is called in its turn.
    """

    def __init__(self, *calls):
        self.calls, self.configs = list(calls), []

    def ListModels(self, request, context):
        return generation_pb2.ListModelsResponse()

    def TranscribeUpload(self, requests, context):
        self.configs.append(config := next(requests).config)
        for answer in self.calls.pop(0):
            if callable(answer):
                answer()
                continue
            response = pb.TranscribeResponse(**answer)
            for each in [] if config.word_timestamps else response.segments:
                each.ClearField("words")
            yield response
        if not response.HasField("usage"):
            context.abort(grpc.StatusCode.UNAVAILABLE, "the gateway is stopping")

    TranscribeLive = TranscribeUpload

    @contextlib.contextmanager
    def served(self):
        server = grpc.server(ThreadPoolExecutor(2))
        stubs.add_TranscriptionServiceServicer_to_server(self, server)
        generation_pb2_grpc.add_GenerationServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None)
