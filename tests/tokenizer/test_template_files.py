import json

import pytest

from tests.support import tiny
from tokenloom.runtime.padding import strip_padding
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_tokenizer.encoder import Encoder

CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
PROCESSOR = {"chat_template.json": {"chat_template": "</s>"}}


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        (PROCESSOR, [2]),
        (PROCESSOR | {CONFIG: {"chat_template": "<s>"}}, [1]),
        (
            {
                CONFIG: {"chat_template": "{{ eos_token }}", "eos_token": "<s>"},
                MAP: {"eos_token": "</s>"},
            },
            [2],
        ),
        (
            {
                CONFIG: {
                    "chat_template": "{{ a_token }}",
                    "extra_special_tokens": {"a_token": "<s>"},
                }
            },
            [1],
        ),
    ],
)
def test_a_template_and_its_tokens_are_found_where_transformers_finds_them(tmp_path, files, ids):
    tiny.save_model(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    item = EncodeItem(chat={"messages": [{"role": "user", "content": "hi"}]})
    assert strip_padding(Encoder(tmp_path).encode([item]).ids) == [ids]
