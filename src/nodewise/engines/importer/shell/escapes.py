"""The backslash escapes of $'...', `echo -e` and `printf`."""

import re

LETTERS = dict(zip("abefnrtv\\", "\a\b\x1b\f\n\r\t\v\\", strict=True))
ESCAPE = re.compile(r"\\(x[\da-fA-F]{1,2}|u[\da-cA-C][\da-fA-F]{3}|0?[0-7]{1,3}|.)", re.S)


def unescape(chars: str, also: str = "") -> str:
    """`also` lists further characters that a backslash leaves as themselves."""

    def character(match: re.Match[str]) -> str:
        code = match[1]
        if code[0] in "01234567":
            return chr(int(code, 8))
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return code if code in also else LETTERS.get(code, match[0])

    return ESCAPE.sub(character, chars)
