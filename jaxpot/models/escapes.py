"""Names spelt as plain identifiers, since pyAgrum's parsers refuse or blank any others."""

import re

_ESCAPE = re.compile(r"uCODE([0-9a-f]{6})")
# In a BIF file: the states of a variable, and those of the parents at the start of a row.
_BIF_STATES = re.compile(r'(\]\s*\{|[{;]\s*\()((?:[^(){}"/]|/(?![/*]))*)(?=[})])')


def escape(text: str, is_bif: bool) -> str:
    if is_bif:
        text = _BIF_STATES.sub(lambda found: found[1] + re.sub(r"[^\s,]+", _state, found[2]), text)
    return re.sub(r"[^\0-\x7f]", _character, text)


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def _state(word: re.Match[str]) -> str:
    """A state such as `<5` or `0-3_days`."""
    return re.sub(r"^\d|\W", _character, word[0])


def _character(found: re.Match[str]) -> str:
    return " " if found[0].isspace() else f"uCODE{ord(found[0]):06x}"
