"""Translations from ATen to the IR, one family a file. Importing a file registers its operators."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
