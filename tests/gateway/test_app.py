import pytest

from tokenloom_gateway.app import advertised_address
from tokenloom_gateway.settings import GatewaySettings


@pytest.mark.parametrize(
    ("settings", "address"),
    [
        ({}, "127.0.0.1:7"),
        ({"host": "::1"}, "[::1]:7"),
        ({"advertise_address": "gateway-0"}, "gateway-0:7"),
        ({"advertise_address": "gateway-0:9"}, "gateway-0:9"),
        ({"advertise_address": "fd00::1"}, "[fd00::1]:7"),
        ({"advertise_address": "[fd00::1]:9"}, "[fd00::1]:9"),
    ],
)
def test_the_address_that_workers_are_given(settings, address):
    assert advertised_address(GatewaySettings(**settings), 7) == address
