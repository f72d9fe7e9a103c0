"""Whose code made an equation: the user's, a library's, JAX's or jaxmc's."""

import enum
import functools
import inspect
import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, cast

import jax
from jax.extend.core import JaxprEqn

from jaxmc.tracing.bodies import function_of

JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
JAXMC_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep

_STAND_INS = (os.sep + "bodies.py", os.sep + "vouched.py")  # They trace on a library's behalf.
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w+)")
_JAX_MATHEMATICS = re.compile(
    r"(_src[/\\](image|lax|nn|numpy|ops|random|scipy|third_party)|experimental)\b"
)


class Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    JAXMC = enum.auto()
    JAX = enum.auto()
    MACHINERY = enum.auto()  # Python's standard library, and JAX's tracing.


class Frame(NamedTuple):
    author: Author
    code: CodeType
    offset: int


@functools.lru_cache(maxsize=1024)
def author_of(file: str) -> Author:
    if file.startswith(JAX_DIRECTORY):
        is_mathematics = _JAX_MATHEMATICS.match(file, len(JAX_DIRECTORY))
        return Author.JAX if is_mathematics else Author.MACHINERY
    if file.startswith(JAXMC_DIRECTORY):
        return Author.MACHINERY if file.endswith(_STAND_INS) else Author.JAXMC
    if _INSTALLED.search(file):
        return Author.LIBRARY
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return Author.MACHINERY if is_standard else Author.USER


def frames(eqn: JaxprEqn) -> Iterator[Frame]:
    """The calls that made an equation, innermost first, back to the start of its own jaxpr."""
    recorded: Any = eqn.source_info.traceback  # JAX gives it no type.
    for code, offset in zip(*recorded.raw_frames(), strict=True) if recorded else ():
        author = author_of(code.co_filename)
        if author is not Author.MACHINERY:
            yield Frame(author, code, offset)
        elif "trace_to_jaxpr" in code.co_name:
            return  # The jaxpr may come from a cache, so earlier calls may be another run's.


def caller(path: Sequence[JaxprEqn]) -> Author:
    """Who called JAX for the last equation of `path`, each of which lies inside the one before."""
    authors = (frame.author for eqn in reversed(path) for frame in frames(eqn))
    return next((author for author in authors if author is not Author.JAX), Author.USER)


def called_directly(eqn: JaxprEqn, function: str) -> bool:
    """Whether the equation comes from a call to this function by code other than JAX's."""
    last = None
    for frame in frames(eqn):
        if frame.author is not Author.JAX:
            return last == function
        last = frame.code.co_name
    return False


def user_line(eqn: JaxprEqn) -> tuple[CodeType, int] | None:
    """The innermost instruction of the user's that led to an equation."""
    return next((f[1:] for f in frames(eqn) if f.author is Author.USER), None)


def place(path: Sequence[JaxprEqn]) -> str:
    """In words, the user's line and the library function that it called."""
    called: dict[Author, str] = {}
    for eqn in reversed(path):
        if name := jax_function(eqn):
            called[Author.JAX] = f"JAX's {name}"
        for author, code, offset in frames(eqn):
            if author is Author.USER:
                line = cast(Any, eqn.source_info.traceback).code_addr2line(code, offset)
                return _at(code, line) + _library(called)
            if code.co_name[0] not in "_<" or (code.co_name == "__call__" and author not in called):
                _note(called, author, code)
    # The function itself is a library's, so the line is the one that is running now.
    running = traceback.walk_stack(inspect.currentframe())
    own = (
        (f.f_code, line) for f, line in running if author_of(f.f_code.co_filename) is Author.USER
    )
    return next(itertools.starmap(_at, own), "") + _library(called)


def jax_function(eqn: JaxprEqn) -> str | None:
    """The name of the function of JAX's that an equation calls, if it calls one."""
    file, name = function_of(eqn) or ("", "")
    return name.lstrip("_") if author_of(file) is Author.JAX and name != "<lambda>" else None


def _at(code: CodeType, line: int) -> str:
    return f" at {os.path.basename(code.co_filename)}:{line}"


def _note(called: dict[Author, str], author: Author, code: CodeType) -> None:
    if "<locals>" in code.co_qualname or code.co_qualname.startswith(("ufunc.", "Program.")):
        return
    package = _INSTALLED.search(code.co_filename) if author is Author.LIBRARY else None
    owner = package[1] if package else "JAX" if author is Author.JAX else "jaxmc"
    called[author] = f"{owner}'s {code.co_qualname}"


def _library(called: dict[Author, str]) -> str:
    found = (called[a] for a in (Author.LIBRARY, Author.JAXMC, Author.JAX) if a in called)
    return next((f", in {function}" for function in found), "")
