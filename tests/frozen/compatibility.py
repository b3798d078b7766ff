"""Whether what worked against one surface still works against another.

A surface maps each name to a line, whose first word says how it may change:

    call, async   parameters: "a" is required, "a=1" has that default, "a=..." is optional; "*" starts the keywords
    has           names, of which there may be more
    ordered       names, of which there may be more at the end
    is            a value, which stays
"""


def breaks(pinned, found):
    """What differs, apart from additions."""
    faults = []
    for name, (kind, *old) in pinned.items():
        if name not in found:
            faults.append(f"{name}: is gone")
        elif found[name][0] != kind:
            faults.append(f"{name}: was {kind!r}, now {found[name][0]!r}")
        else:
            faults += [f"{name}: {fault}" for fault in _RULES[kind](old, found[name][1:])]
    return faults


def _parameters(words):
    """The positional names in order, and each name's default (None if it is required)."""
    positional, defaults, keywords = [], {}, False
    for word in words:
        name, equals, default = word.partition("=")
        keywords = keywords or name.startswith("*")
        if name not in ("*", "**", "/"):
            defaults[name] = default if equals else None
            if not keywords:
                positional.append(name)
    return positional, defaults


def _call(old, new):
    (old_order, old_defaults), (new_order, new_defaults) = _parameters(old), _parameters(new)
    if new_order[: len(old_order)] != old_order:
        yield f"took {old_order} by position, now {new_order}"
    if "/" in new and "/" not in old:
        yield from (f"{name} is no longer a keyword" for name in new_order[: new.index("/")] if name in old_defaults)
    for name, default in old_defaults.items():
        if name not in new_defaults:
            if "**" not in new:
                yield f"{name} is gone"
        elif default is not None and new_defaults[name] is None:
            yield f"{name} is now required"
        elif default not in (None, "...") and new_defaults[name] not in (default, "..."):
            yield f"{name} had the default {default}, now {new_defaults[name]}"
    for name, default in new_defaults.items():
        if default is None and name not in old_defaults:
            yield f"{name} is new and required"


def _has(old, new):
    return [f"{each} is gone" for each in old if each not in new]


def _ordered(old, new):
    return [] if new[: len(old)] == old else [f"began with {old}, now {new}"]


def _is(old, new):
    return [] if old == new else [f"was {old}, now {new}"]


_RULES = {"call": _call, "async": _call, "has": _has, "ordered": _ordered, "is": _is}
