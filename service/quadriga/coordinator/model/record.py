"""The base class of everything that the database holds as JSON."""

import msgspec


class Record(msgspec.Struct, forbid_unknown_fields=True, dict=True):
    """Every field is stored, so a new one needs a default, and a renamed one a migration.

    Attributes that `__post_init__` sets are not stored: each coordinator rebuilds them.
    msgspec gives each instance its own copy of a default such as `[]`.
    """
