"""The ops, with a file for each family: its rules, kernels, decompositions and costs.

Importing this package fills the op table, `shardlang.rules.table.TABLE`, from every file in it.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
