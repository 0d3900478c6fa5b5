"""Every rule that this process knows: the user's, installed plug-ins' and the built-in ones."""

import functools
import importlib
import pkgutil

from opwright.ops import catalog
from opwright.rewrites.engine.rule import Rule, users_rules

ENTRY_POINT_GROUP = "opwright.rules"
_PACKAGES = ("recognize", "static", "fuse", "lower")


def all_rules() -> tuple[Rule, ...]:
    """Users' come first, so that they are tried before a built-in one of the same order."""
    built_in = _built_in_rules()
    return (*users_rules.values(), *built_in)


@functools.cache
def _built_in_rules() -> tuple[Rule, ...]:
    """Those at the top level of a module of these packages, or in its list `RULES`."""
    rules: dict[Rule, None] = {}
    for name in _PACKAGES:
        package = importlib.import_module(f"opwright.rewrites.{name}")
        for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            names = vars(importlib.import_module(module_info.name))
            found = (*names.values(), *names.get("RULES", ()))
            rules |= dict.fromkeys(item for item in found if isinstance(item, Rule))
    catalog.all_ops()  # a plug-in may define rules beside its ops
    catalog.load_plug_ins(ENTRY_POINT_GROUP)
    return tuple(rules)
