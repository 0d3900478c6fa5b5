"""Numba stores each `raise` as a pickle, which only Python can read. A kernel gets the text."""

import pickle
import re

# The linker adds a number to a name that is taken.
_PICKLE = re.compile(
    r'^(@\.const\.pickledata\.\w+(?:\.\d+)* = .*constant) \[\d+ x i8\] c"([^"]*)"', re.MULTILINE
)
_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")


def in_place_of_pickles(llvm_source: str) -> str:
    return _PICKLE.sub(_as_text_constant, llvm_source)


def _as_text_constant(match: re.Match[str]) -> str:
    pickled = _ESCAPE.sub(_unescaped, match[2].encode())
    text = _wording(pickled).encode(errors="replace") + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in text)
    return f'{match[1]} [{len(text)} x i8] c"{escaped}"'


def _unescaped(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes([int(match[1], 16)])


def _wording(pickled: bytes) -> str:
    try:
        kind, arguments, _place = pickle.loads(pickled)
        return f"{kind.__name__}: {kind(*arguments or ())}"
    except Exception:  # such as a class that was local to a function
        return "the kernel raised an exception"
