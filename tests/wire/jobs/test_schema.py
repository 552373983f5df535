import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pytest

from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema


@dataclass(frozen=True)
class Oven:
    degrees: Annotated[float, schema.Bounds(above=0, below=300)] = 180.0
    fan: bool = False


@dataclass(frozen=True)
class Recipe:
    eggs: Annotated[int, schema.Bounds(at_least=1)]
    title: str | None = None
    kind: Literal["cake", "bread"] = "cake"
    tags: tuple[str, ...] = ()
    grams: dict[str, int] = field(default_factory=dict)
    oven: Oven = Oven()


def test_values_take_their_declared_types_and_none_takes_the_default():
    raw = {"eggs": 2.0, "title": 7, "kind": None, "tags": "quick", "oven": {"degrees": 200}}
    assert repr(schema.read(Recipe, raw)) == repr(Recipe(2, "7", tags=("quick",), oven=Oven(200.0)))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"eggs": None}, "The key 'eggs' is required."),
        ({"egs": 1}, "Unknown key 'egs'. Did you mean 'eggs'?"),
        ({"fan": True}, "Unknown key 'fan'. Did you mean 'oven.fan'?"),
        ({"oven": {"zzz": 1}}, "Unknown key 'oven.zzz'. Use degrees or fan."),
        ({"oven": 200}, "oven must be a mapping with keys such as degrees, not 200."),
        ({"eggs": 1.5}, "eggs must be a whole number, not 1.5."),
        ({"eggs": True}, "eggs must be a whole number, not True."),
        ({"eggs": 0}, "eggs is 0. It must be at least 1."),
        ({"oven": {"degrees": 0}}, "oven.degrees is 0.0. It must be above 0."),
        ({"oven": {"degrees": 300}}, "oven.degrees is 300.0. It must be below 300."),
        ({"oven": {"degrees": math.nan}}, "oven.degrees must be a number, not nan."),
        ({"oven": {"degrees": 10**400}}, "oven.degrees must be a number"),
        ({"oven": {"fan": 1}}, "oven.fan must be true or false, not 1."),
        ({"kind": "Bread"}, "kind cannot be 'Bread'. Did you mean 'bread'?"),
        ({"grams": {"flour": "a lot"}}, "grams.flour must be a whole number, not 'a lot'."),
        ({"grams": ["flour"]}, "grams must be a mapping"),
        ({"grams": {"\ud800": 1}}, "A key of grams must be text"),
        ({"title": 1.5}, "title must be text (put it in quotes), not 1.5."),
        ({"title": "a\0"}, "title must be text"),
    ],
)
def test_an_error_names_the_key_and_the_fix(raw, message):
    with pytest.raises(InputError) as error:
        schema.read(Recipe, {"eggs": 1} | raw)
    assert str(error.value).startswith(message)


def test_the_type_under_a_path_is_known_before_a_value_is_read():
    paths = ["eggs", "title", "tags", "grams.flour", "oven.fan", "oven.unknown", "eggs.deeper"]
    types = [schema.leaf_type(Recipe, path.split(".")) for path in paths]
    assert types == [int, str, str, int, bool, Any, Any]
