"""A pattern for each format that is enforced. Any other format is an annotation.

Each matches only what the format's RFC and the usual parsers accept, with bounded digits.
"""

_HEX = "[0-9a-fA-F]"
_ALNUM = "[a-zA-Z0-9]"

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-"
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[zZ]|[+-]{_CLOCK})"
_COUNT = "[0-9]{1,6}"
_SECONDS = "[0-9]{1,8}S"
_MINUTES = f"{_COUNT}M(?:{_SECONDS})?"
_HOURS = f"T(?:{_COUNT}H(?:{_MINUTES})?|{_MINUTES}|{_SECONDS})"
_MONTHS = f"{_COUNT}M(?:{_COUNT}D)?"
_DURATION = f"P(?:(?:{_COUNT}Y(?:{_MONTHS})?|{_MONTHS}|{_COUNT}D)(?:{_HOURS})?|{_HOURS}|{_COUNT}W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    some = f"{_GROUP}(?::{_GROUP}){{{max(least, 1) - 1},{most - 1}}}" if most else ""
    return some if least else f"(?:{some})?"


def _either(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _ipv4_network(bits: int) -> str:
    """The bits past the prefix are zero."""
    whole, part = divmod(bits, 8)
    partial = _either(*map(str, range(0, 256, 256 >> part)))
    return r"\.".join([*[_OCTET] * whole, partial, "0", "0", "0"][:4]) + f"/{bits}"


_IPV6 = _either(_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)))
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_IPV4_NETWORK = _either(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _either(f"{_IPV6}/128", *(f"{_groups(0, n)}::/{16 * n}" for n in range(8)))

_LABEL = f"{_ALNUM}(?:[a-zA-Z0-9-]{{0,61}}{_ALNUM})?"
_PLAIN_LABEL = f"{_ALNUM}(?:-?{_ALNUM}){{0,31}}"  # Two hyphens may mark Punycode.
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"
# The parts' lengths add up to less than 254. Counting the whole as well is too much for llguidance.
_EMAIL = (
    rf"{_ATOM}(?:\.?{_ATOM}){{0,31}}@(?:{_PLAIN_LABEL}\.){{1,2}}(?:{_ALNUM}{{1,15}}\.){{0,2}}"
    "(?!(?i:arpa|invalid|local|localhost|onion|test)>?$)[a-zA-Z]{2,24}"
)


def _url_text(more: str) -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_PORT = "(?::(?:6553[0-5]|655[0-2][0-9]|65[0-4][0-9]{2}|6[0-4][0-9]{3}|[1-5]?[0-9]{1,4}))?"
_WORDS = "(?:-?[a-zA-Z0-9_])*"
# Parsers take a name that ends in a number for an address.
_HOST = _either(rf"(?:[a-zA-Z0-9_]{_WORDS}\.)*[a-zA-Z]{_WORDS}", _IPV4, rf"\[{_IPV6}\]")
_SEGMENTS = f"(?:/{_url_text(':@')}*)*"
_AUTHORITY = f"//(?:{_url_text(':')}+@)?{_HOST}{_PORT}{_SEGMENTS}"
_QUERY = rf"(?:\?{_url_text(':@/?')}*)?(?:#{_url_text(':@/?')}*)?"
_PATH = f"/?(?:{_url_text(':@')}+{_SEGMENTS})?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_URI = (
    _either(
        f"(?!(?i:file):){_SCHEME}{_AUTHORITY}",
        f"(?!(?i:https?|wss?|ftp|file):){_SCHEME}{_PATH}",
        f"(?:file|sqlite|unix):///{_url_text(':@/')}*",
    )
    + _QUERY
)
_RELATIVE = _either(_AUTHORITY, f"(?:{_url_text('@')}+{_SEGMENTS})?", f"(?=/){_PATH}") + _QUERY
_POINTER = "(?:/(?:[^/~]|~[01])*)*"

_REGEX_ATOM = r"(?:[^\\.+*?()|\[\]{}^$]|\.|\\[dDwWsS\\.+*?()|\[\]{}^$/-]"
_REGEX_ATOM += r"|\[\^?(?:a-z|A-Z|0-9|a-f|A-F|1-9|\\[dws]|[a-zA-Z0-9_ .,:@%+/])+-?\])"
_REPEAT = r"(?:[*+?]|\{[0-9]{1,2},?\}|\{[01],[1-9][0-9]?\}|\{[2-9],[1-9][0-9]\})?"
_REGEX = rf"\^?(?:(?:{_REGEX_ATOM}|\((?:{_REGEX_ATOM}{_REPEAT}|\|)+\)){_REPEAT}|\|)*\$?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(more: str) -> str:
    letter = f"[a-zA-Z0-9{more}]"
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _either(_URI, _RELATIVE)),
    "uri-template": rf"(?:[a-zA-Z0-9._~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]{{0,5}})(?:#|{_POINTER})",
    "regex": _REGEX,
    "uuid": _uuid(_HEX, _HEX),
    # Pydantic's own.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": "-?[0-9]{1,19}(?:/[1-9][0-9]{0,18})?",
    "name-email": f"(?:{_EMAIL}|[a-zA-Z]{{1,30}}(?: [a-zA-Z]{{1,30}}){{0,3}} <{_EMAIL}>)",
    "multi-host-uri": f"(?!(?i:file):){_SCHEME}{_AUTHORITY}",
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": _either(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _either(_IPV4_NETWORK, _IPV6_NETWORK),
}
FORMATS = {name: f"^{pattern}$" for name, pattern in _FORMATS.items()}
