"""Case-insensitive matching of a recipe's literal values."""

import pytest

from chipnode import ChipnodeError
from chipnode_export.training.recipe import load_recipe

RECIPE = """
modality = "{}"
policy = "{}"
scale = "{}"
copies = ["{}"]
views.Mine = {{ kind = "{}" }}
levels = [{{ name = "Mine", view = "Mine", kind = "{}", search = {{ kernel = ["{}"] }} }}]
"""
LITERALS = ["sar", "series", "db", "mirrored", "profile", "profile-svm", "rbf"]


def load_with_literals(directory, literals):
    (directory / "mine.toml").write_text(RECIPE.format(*literals))
    return load_recipe(directory / "mine.toml")


def test_load_recipe_ignores_case_of_literals_but_not_names(tmp_path):
    uppercase = load_with_literals(tmp_path, map(str.upper, LITERALS))
    lowercase = load_with_literals(tmp_path, LITERALS)
    assert uppercase.levels[0].create_candidates()[0].kernel == "rbf"
    uppercase.levels[0].search = lowercase.levels[0].search
    assert uppercase == lowercase
    assert (uppercase.levels[0].name, [*uppercase.views]) == ("Mine", ["Mine"])
    assert load_recipe("SAR") == load_recipe("sar")


def test_load_recipe_lists_choices_for_invalid_literal(tmp_path):
    with pytest.raises(ChipnodeError, match=r"`modality`.*'radar'.*sar, thermal"):
        load_with_literals(tmp_path, ["radar", *LITERALS[1:]])
