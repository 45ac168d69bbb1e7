"""The kernels, expansions and handlers that rules name, a file for each family. Importing registers them."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
