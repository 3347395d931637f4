"""Keys with fields, such as "layers.{i}.weight"."""

import re
from collections.abc import Mapping

from .._core.errors import PatternError

_FIELD = re.compile(r"\{(\*?)([^{}]*)\}")


class Template:
    """A key in a rule. `{name}` matches within one part of a key, and `{*name}` several parts."""

    def __init__(self, text: str) -> None:
        found = _FIELD.findall(text)
        if re.search("[{}]", _FIELD.sub("", text)) or not all(x.isidentifier() for _, x in found):
            raise PatternError(f"write each field of {text!r} as {{name}} or {{*name}}.")
        if text != text.strip():
            raise PatternError(f"the key {text!r} starts or ends with white space.")
        self.text = text
        self.fields = tuple(dict.fromkeys(name for _, name in found))
        self.paths = {name for star, name in found if star}
        # This is equal for two keys that differ only in the names of their fields.
        self.outline = _FIELD.sub(lambda x: f"{{{x[1]}{self.fields.index(x[2])}}}", text)
        self._format = _FIELD.sub(r"{\2}", text)

        literals = map(re.escape, _FIELD.split(text)[::3])
        expression = next(literals)
        for (star, name), literal in zip(found, literals, strict=True):
            if f"(?P<{name}>" in expression:  # A field that is repeated has one value.
                expression += f"(?P={name}){literal}"
            else:
                expression += f"(?P<{name}>{'.' if star else '[^.]'}+){literal}"
        self._expression = re.compile(expression)

    def match(self, key: str) -> dict[str, str] | None:
        """The value of each field, if the whole key fits."""
        found = self._expression.fullmatch(key)
        return None if found is None else found.groupdict()

    def fill(self, fields: Mapping[str, object]) -> str:
        return self._format.format_map(fields)

    def examples(self) -> list[str]:
        """Keys that another template fits only if it fits all keys of this one."""
        values = {name: chr(0xE000 + i) for i, name in enumerate(self.fields)}  # for private use
        longer = {name: ".".join(values[name] * 9) for name in self.paths}
        return [self.fill(values), self.fill(values | longer)]
