import pytest

from tokenloom.runtime.errors import RequestError
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway.admission.limits import MAX_ANSWER_TOKENS, AnswerSize


def test_only_an_answer_that_is_sure_to_be_too_large_is_refused_beforehand():
    request = GenerateRequest(max_new_tokens=2000, logprobs=20)
    (size := AnswerSize()).expect(request, 128)
    with pytest.raises(RequestError, match="at least 5376000 tokens and alternatives"):
        size.add_output(request, 128 * 2000)
    request.ignore_eos = True
    with pytest.raises(RequestError, match="at least 5376000") as caught:
        size.expect(request, 128)
    assert caught.value.retry_after is None


def test_an_answer_that_finds_its_call_full_may_come_again():
    call, request = AnswerSize(), GenerateRequest()
    first, second = AnswerSize(call), AnswerSize(call)
    first.add_output(request, MAX_ANSWER_TOKENS)
    with pytest.raises(RequestError, match="send this request again") as caught:
        second.add_output(request, 1)
    assert caught.value.retry_after == 0
    first.withdraw()
    second.add_output(request, MAX_ANSWER_TOKENS)
