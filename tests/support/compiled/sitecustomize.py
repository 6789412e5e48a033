"""Lets the simulated pods of the tests share compiled code, and then puts the card under them.

Each pod unpacks the agent into a folder of its own, and compiling that anew was a third of a test.
"""

import marshal
import os
from _imp import _fix_co_filename
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, source_hash

import simcard

_FOLDER = os.path.join(os.path.dirname(__file__), "__pycache__", MAGIC_NUMBER.hex())
_compile = SourceFileLoader.source_to_code


def _compile_once(loader, data, path, *more, **options):
    if "/.podguard-agent/" not in str(path) or "/site-packages/" in str(path):
        return _compile(loader, data, path, *more, **options)
    stored = os.path.join(_FOLDER, source_hash(data).hex())
    if not os.path.exists(stored):
        os.makedirs(_FOLDER, exist_ok=True)
        with open(f"{stored}.{os.getpid()}.{id(data)}", "wb") as file:
            marshal.dump(_compile(loader, data, path, *more, **options), file)
        os.replace(file.name, stored)
    with open(stored, "rb") as file:
        code = marshal.loads(file.read())
    _fix_co_filename(code, path)
    return code


SourceFileLoader.source_to_code = _compile_once
simcard.install()
