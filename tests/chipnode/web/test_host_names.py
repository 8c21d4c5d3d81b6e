import pytest

from chipnode.utils.errors import ChipnodeError
from chipnode.web.host_names import parse_host_names


def test_parse_host_names_drops_port():
    values = ["gate.local:8080", "*.example.com", "*", "[::1]:80", "192.0.2.7"]
    assert parse_host_names(values) == ["gate.local", "*.example.com", "*", "[::1]", "192.0.2.7"]


@pytest.mark.parametrize("value", ["gate*", "*gate", "", "http://gate.local", "gate.local/", "a,b", "::1", "gäte"])
def test_parse_host_names_rejects_unmatchable_value(value):
    with pytest.raises(ChipnodeError, match="--host-name"):
        parse_host_names([value])
