"""Quick looks at a text file's bytes, each of which nearly always spares a second reading of it."""

import numpy as np

_LINE_END, _QUOTE, _ZERO = b'\n"0'


def has_full_lines(content: bytes, separator: str, first: int, lines: int, cells: int) -> bool:
    """Whether the `lines` lines after the `first` surely have `cells` cells each, if none has more."""
    if separator == " " or not separator.isascii():
        return False
    text = np.frombuffer(content, np.uint8)
    ends, separators = text == _LINE_END, text == ord(separator)
    if _QUOTE in content:
        outside = ~np.logical_xor.accumulate(text == _QUOTE)
        ends, separators = ends & outside, separators & outside
    starts = np.concatenate([[0], np.flatnonzero(ends) + 1, [len(text)]])
    if len(starts) <= first + lines:
        return False
    return np.count_nonzero(separators[starts[first] : starts[first + lines]]) == lines * (cells - 1)


def may_pad_numbers(content: bytes, decimal: str, separator: str) -> bool:
    """Whether some whole number may be spelled with a plus or a leading zero, as the code 071 is."""
    text = np.frombuffer(b"\n" + content, np.uint8)
    digits = text - _ZERO < 10
    within = digits | (text == ord(decimal)) if decimal != separator else digits
    return b"+" in content or bool((~within[:-2] & (text[1:-1] == _ZERO) & digits[2:]).any())
