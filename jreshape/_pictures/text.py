"""Making users' text safe to put in a picture."""

import unicodedata


def printable(text: str) -> str:
    """The text, with a backslash escape for each character that XML forbids or would not show."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Cn") and character != "\n"
        else character
        for character in text
    )
