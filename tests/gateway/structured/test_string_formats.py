import calendar

import pytest

from tests.support.formats import check_json, matcher
from tests.support.walks import MATCHERS, answers, takes
from tokenloom_gateway.structured.string_formats import FORMATS

EXAMPLES = {
    "date": (["0001-01-01", "2024-12-31"], ["0000-01-01", "2024-04-31"]),
    "time": (["23:59:59Z", "08:30:00.123456+02:00"], ["23:59:60Z", "08:30:00"]),
    "duration": (["P3Y6M4DT12H30M5S", "PT86400S", "P2W"], ["P", "PT", "P1234567D"]),
    "email": (
        ["jo.bloggs+x@mail.example-shop.co.uk"],
        ["a@b", "a..b@c.com", "a@b.test", "a@[1.2.3.4]", "a" * 65 + "@b.com"],
    ),
    "hostname": (["localhost", "a-1.b.com"], ["-a", "a" * 64, "a." * 127 + "a"]),
    "ipv6": (["::", "::1", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    "uri": (
        ["https://u:p@a.com:8080/b%20c?d=e#f", "mailto:a@b.c", "urn:isbn:1", "file:///a/b"],
        ["http:", "http://", "http://a:65536", "http://1.2.3.999", "a/b", "http://a/b c"],
    ),
    "uri-reference": (["", "../a?b", "/a:b", "//a.com/b", "#c", "http://a.com"], ["a b", ":a"]),
    "uri-template": (["/users/{id}{?q}"], ["/{a"]),
    "json-pointer": (["", "/a~1b/0"], ["a", "/~2"]),
    "regex": ([r"^[a-z0-9_]{2,16}(\.com|x)+$"], ["(", "a**", "[z-a]"]),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_format_allows_its_usual_values_and_no_faulty_ones(name):
    checked, (good, bad) = matcher(MATCHERS, {"format": name}), EXAMPLES[name]
    assert [each for each in good + bad if takes(checked, each)] == good


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_works_beside_a_length(name):
    texts = answers(schema := {"type": "string", "format": name, "maxLength": 60}, 5)
    assert len(texts) == 5
    for text in texts:
        check_json(schema, text)


def test_the_29th_of_february_comes_only_in_leap_years():
    checked = matcher(MATCHERS, {"format": "date"})
    for year in (*range(1, 13), *range(1896, 1912), *range(1996, 2105)):
        assert takes(checked, f"{year:04}-02-29") == calendar.isleap(year)
