import inspect

import pytest

from tests.support import tiny
from tests.support.exporting import start
from tokenloom.runtime import features, guiding
from tokenloom.runtime.errors import RequestError
from tokenloom.v1.worker_pb2 import Beams, Row
from tokenloom_gateway.admission.capacity import check_fits
from tokenloom_model.serving import speech_wire, wire


@pytest.mark.parametrize("feature", features.FEATURES)
def test_a_worker_reads_every_field_that_it_announces(feature):
    name = feature.rpartition(".")[2]
    source = "".join(map(inspect.getsource, (wire, speech_wire, guiding.Guide.__init__)))
    assert name in wire._RULES or f".{name}" in source


def test_a_search_on_a_windowed_model_is_refused_only_if_it_cannot_fit(tmp_path):
    tiny.save_model(tmp_path, "mistral", sliding_window=16, max_position_embeddings=4096)
    search = Row(max_new_tokens=300, beams=Beams(width=8, returned=1), repetition_penalty=1)
    roomy, tight = (start(tmp_path, kv_cache_tokens=n, max_sequences=8) for n in (4096, 512))
    check_fits(search, 3000, wire.hello(roomy))
    assert wire.read_row(search, [5] * 3000, roomy).width == 8
    with pytest.raises(RequestError, match=r"can need 2304 tokens .* has 512"):
        wire.read_row(search, [5] * 3000, tight)


def test_a_refusal_counts_recurrent_states(tmp_path):
    tiny.save_model(tmp_path, "qwen3_5_text", **tiny.QWEN35)
    search = Row(max_new_tokens=30, beams=Beams(width=4, returned=1), repetition_penalty=1)
    with pytest.raises(RequestError, match=r"two recurrent states take \d+ of those"):
        wire.read_row(search, [5] * 30, start(tmp_path, kv_cache_tokens=256, max_sequences=8))
