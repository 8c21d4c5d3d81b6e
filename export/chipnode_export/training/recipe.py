"""Recipes: the TOML files that define a cascade's views, its levels and its exit policy."""

import tomllib
from collections.abc import Collection
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import msgspec
from msgspec import Meta, Struct, inspect
from msgspec.structs import replace
from sklearn.base import BaseEstimator
from sklearn.model_selection import ParameterGrid

from chipnode.recognition.bundle import Modality, Scale
from chipnode.recognition.cascade import UnitInterval
from chipnode.recognition.views import AnyView
from chipnode.utils.errors import ChipnodeError
from chipnode_export.calibration.error_limits import ErrorLimit, ErrorLimits
from chipnode_export.levels import LEVEL_KINDS
from chipnode_export.levels.base import Level
from chipnode_export.levels.estimator import validate_estimator
from chipnode_export.training.augmentation import Augmentation

_BUILT_IN_DIRECTORY = resources.files("chipnode_export") / "recipes"

ADAPTED_FIELDS = ("augmentations", "views", "levels", "choices")
"""The fields of a recipe that training may change to suit the chips."""


class LevelConfig(Struct, forbid_unknown_fields=True):
    """One `[[levels]]` table of a recipe."""

    name: str
    """The level's name in reports."""
    kind: str
    """The type of classifier. Each kind's settings are listed below."""
    view: str
    """The key in `views` of the level's input."""
    settings: dict[str, Any] = {}
    """The settings of the level's `kind`."""
    search: dict[str, Annotated[list[Any], Meta(min_length=1)]] = {}
    """Settings with several values, among which cross-validation chooses."""
    augmentations: list[Augmentation] = msgspec.field(default_factory=list, name="copies")
    """Augmentations for this level alone, in addition to the recipe's."""
    exit_fraction: UnitInterval = msgspec.field(default=0.7, name="exit_share")
    """The maximum fraction of the known chips reaching this level that exit at one of its tests."""
    optional: bool = False
    """Whether to drop the level unless it is significantly more accurate than the previous one."""

    def __post_init__(self) -> None:
        self.kind = self.kind.strip().lower()
        if self.kind not in LEVEL_KINDS:
            raise ValueError(f"a level's `kind` is {self.kind!r}; use one of {', '.join(LEVEL_KINDS)}")
        self.create_candidates()

    def create_candidates(self) -> list[Level]:
        """Return an unfitted level for each combination of the settings under `search`."""
        kind = LEVEL_KINDS[self.kind]
        valid_keys = [field.encode_name for field in msgspec.structs.fields(kind)]
        if invalid_keys := {*self.settings, *self.search} - {*valid_keys}:
            raise ValueError(f"{self.kind} has no setting `{min(invalid_keys)}`; use one of {', '.join(valid_keys)}")
        return [convert_ignoring_case(self.settings | combination, kind) for combination in ParameterGrid(self.search)]


class RecipeOption(Struct, forbid_unknown_fields=True):
    """A change to a recipe."""

    views: dict[str, dict[str, Any]] = {}
    """Settings of views, or new views."""
    settings: dict[str, Any] = {}
    """Settings to override in the first level."""
    augmentations: list[Augmentation] | None = msgspec.field(default=None, name="copies")
    """If given, these replace the recipe's augmentations."""
    levels: list[LevelConfig] | None = None
    """If given, these replace the recipe's levels."""


class RecipeChoice(Struct, forbid_unknown_fields=True):
    """One `[[choices]]` table. Training selects the best of its options, if that outperforms the unchanged recipe."""

    name: str
    """The choice's name, which `inspect` shows."""
    options: dict[str, RecipeOption]
    """The alternative changes to the recipe, by name."""
    default: str = "as written"
    """The text that `inspect` shows if no option is selected."""
    min_gain: UnitInterval = 0.005
    """The minimum gain in balanced accuracy, beyond its standard error, for which an option is selected."""


class Recipe(Struct, forbid_unknown_fields=True, kw_only=True):
    """The contents of a recipe file."""

    name: str = ""
    """The recipe's name, which the bundle stores."""
    modality: Modality
    """The kind of sensor: `sar` or `thermal`."""
    policy: Literal["hierarchy", "parallel", "series"] = "hierarchy"
    """The exit tests: each level alone (`series`), all levels fused (`parallel`), or both kinds (`hierarchy`)."""
    scale: Scale = "linear"
    """The unit of a radar chip's values: amplitude, power or decibels."""
    max_wrong: ErrorLimit | None = None
    """The maximum error rate of each predicted label, as for `train --max-wrong`."""
    max_unknown: ErrorLimit | None = None
    """The maximum fraction of unknown objects that get a label, as for `train --max-unknown`."""
    accept: ErrorLimit | None = None
    """The coverage to aim for, as for `train --accept`."""
    open_set_fraction: UnitInterval = msgspec.field(default=0.8, name="unfamiliar_share")
    """The fraction of rejections of known chips that the open-set gate causes. Confidence causes the rest."""
    steepness: Annotated[float, Meta(gt=0)] = 4.0
    """The log-odds against `other` of the median known chip. A higher value gives a sharper gate."""
    recommended_chip_count: int = msgspec.field(default=0, name="enough_chips")
    """If `max_unknown` is disabled, training warns of a class with fewer chips: rejection is then weak."""
    mu: UnitInterval | None = None
    """The discount on earlier levels in a fusion. Cross-validation chooses it unless it is given."""
    augmentations: list[Augmentation] | None = msgspec.field(default=None, name="copies")
    """The augmentations of each training chip. By default, each level kind selects its own."""
    views: dict[str, AnyView]
    """The views by name. Each is a table with a `kind` and that kind's settings."""
    levels: Annotated[list[LevelConfig], Meta(min_length=1)]
    """The levels, in order of increasing cost."""
    choices: list[RecipeChoice] = []
    """The changes to the recipe among which cross-validation selects."""

    def __post_init__(self) -> None:
        for level in self.levels:
            if level.view not in self.views:
                raise ValueError(f"the level {level.name!r} has an undefined `view`; add a table [views.{level.view}]")

    def apply_overrides(
        self, max_wrong: float | None, max_unknown: float | None, accept: float | None, scale: str | None
    ) -> Self:
        """Return a copy in which each argument that is not `None` replaces the field of its name.

        Raises:
            ChipnodeError: A limit is outside (0, 1], or `scale` is not a `Scale`.
        """
        ErrorLimits.from_options(max_wrong, max_unknown, accept)  # Validates the ranges.
        scale = scale and match_choice(scale, get_args(Scale), "scale")
        overrides = {"max_wrong": max_wrong, "max_unknown": max_unknown, "accept": accept, "scale": scale}
        return replace(self, **{key: value for key, value in overrides.items() if value is not None})

    def apply_estimator(self, estimator: BaseEstimator | None) -> Self:
        """Return a copy whose levels of kind `estimator` fit `estimator`.

        If the recipe has no such level, one on the first level's view replaces all its levels and choices.

        Raises:
            ChipnodeError: `estimator` is not an exportable classifier, or is `None` and a level requires one.
        """
        names = [level.name for level in self.levels if level.kind == "estimator"]
        if estimator is None:
            if names:
                raise ChipnodeError(
                    f"the level {names[0]!r} has the kind `estimator`, but no classifier is given; "
                    "pass `estimator` to chipnode_export.train or ChipClassifier in Python"
                )
            return self
        validate_estimator(estimator)
        if not names:
            level = LevelConfig(type(estimator).__name__, "estimator", self.levels[0].view)
            return replace(self, levels=[level], choices=[]).apply_estimator(estimator)
        levels = [
            replace(level, settings=level.settings | {"estimator": estimator}) if level.kind == "estimator" else level
            for level in self.levels
        ]
        return replace(self, levels=levels)

    def get_augmentations(self, level: LevelConfig) -> list[str]:
        """Return the augmentations of `level`: the recipe's or its kind's defaults, followed by its own."""
        return [*level.create_candidates()[0].select_augmentations(self.augmentations), *level.augmentations]

    def apply_option(self, option: RecipeOption) -> Self:
        """Return a copy of the recipe with the changes of `option`."""
        views = msgspec.to_builtins(self.views)
        views |= {name: views.get(name, {}) | settings for name, settings in option.views.items()}
        first_level, *other_levels = option.levels or self.levels
        return replace(
            self,
            views=convert_ignoring_case(views, dict[str, AnyView]),
            levels=[replace(first_level, settings=first_level.settings | option.settings), *other_levels],
            augmentations=self.augmentations if option.augmentations is None else option.augmentations,
        )


def list_built_in_recipes() -> list[str]:
    """Return the sorted names of the built-in recipes."""
    return sorted(Path(file.name).stem for file in _BUILT_IN_DIRECTORY.iterdir() if file.name.endswith(".toml"))


def load_recipe(name: str | Path) -> Recipe:
    """Load and validate a recipe.

    Args:
        name: A built-in recipe's name, or the path of a TOML file. A level's `file` is relative to that file.

    Raises:
        ChipnodeError: The recipe does not exist, or is invalid.
    """
    file = (
        _BUILT_IN_DIRECTORY / f"{name}.toml".lower()
        if isinstance(name, str) and name.lower() in list_built_in_recipes()
        else Path(name)
    )
    if not file.is_file():
        raise ChipnodeError(
            f"the recipe {name} does not exist; pass a TOML file or one of {', '.join(list_built_in_recipes())}"
        )
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        recipe = convert_ignoring_case({"name": Path(file.name).stem} | table, Recipe)
        for option in (option for choice in recipe.choices for option in choice.options.values()):
            msgspec.convert(msgspec.to_builtins(recipe.apply_option(option)), Recipe)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ChipnodeError(f"the recipe {name} is invalid: {error}") from None
    recipe_directory = Path(name).parent
    for level in recipe.levels:
        if "file" in level.settings:
            level.settings["file"] = str(recipe_directory / level.settings["file"])
        if "file" in level.search:
            level.search["file"] = [str(recipe_directory / path) for path in level.search["file"]]
    return recipe


def convert_ignoring_case[T](table: dict[str, Any], target_type: type[T]) -> T:
    """Convert `table` to `target_type` as `msgspec.convert` does, matching literals in any letter case.

    For example, `modality = "SAR"` becomes `"sar"`.

    Raises:
        ChipnodeError: A literal is not one of its choices.
        msgspec.ValidationError: `table` is otherwise invalid.
    """
    return msgspec.convert(_normalize_case(table, inspect.type_info(target_type), ""), target_type)


def _normalize_case(value: Any, expected_type: inspect.Type, key: str) -> Any:
    match value, expected_type:
        case str(), inspect.LiteralType(values=choices):
            return match_choice(value, [*map(str, choices)], key)
        case list(), inspect.CollectionType(item_type=item):
            return [_normalize_case(element, item, key) for element in value]
        case dict(), inspect.DictType(value_type=item):
            return {name: _normalize_case(element, item, name) for name, element in value.items()}
        case dict(), inspect.StructType(fields=fields) | inspect.DataclassType(fields=fields):
            types = {field.encode_name: field.type for field in fields}
            return {
                name: _normalize_case(element, types.get(name, inspect.AnyType()), name)
                for name, element in value.items()
            }
        case _, inspect.Metadata(type=inner):
            return _normalize_case(value, inner, key)
        case _, inspect.UnionType(types=members):
            types_by_tag = {
                str(element.tag): element
                for element in members
                if isinstance(element, inspect.StructType) and element.tag
            }
            if types_by_tag and isinstance(value, dict) and isinstance(value.get("kind"), str):
                value = value | {"kind": match_choice(value["kind"], types_by_tag, "kind")}
                return _normalize_case(value, types_by_tag[value["kind"]], key)
            for member in members:
                value = _normalize_case(value, member, key)
    return value


def match_choice(value: str, choices: Collection[str], key: str) -> str:
    """Return the element of `choices` that equals `value`, ignoring case and surrounding whitespace.

    Raises:
        ChipnodeError: No choice matches. The message names `key` and lists `choices`.
    """
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if value.strip().lower() not in choices_by_lowercase:
        raise ChipnodeError(f"`{key}` is {value!r}; use one of {', '.join(choices)}")
    return choices_by_lowercase[value.strip().lower()]
