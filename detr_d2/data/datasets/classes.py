"""Class lists: made from names, merged, renamed, narrowed, and matched with one another."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

from detr_d2.data.datasets.locating import fold
from detr_d2.data.datasets.records import Category, Findings, Record, Split, clean_name
from detr_d2.errors import UserError

UNNAMED = "object"  # the class of formats that have none


def checked_name(name: object) -> str:
    """The name as it is spelled. `ClassChoice.apply` cleans it."""
    if not isinstance(name, str | int | float) or not clean_name(name):
        raise ValueError(f"the class name is {name!r}. Give it a name")
    return str(name)


class ClassNames:
    """For formats in which each object names its class."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}
        self._declared: dict[str, None] = {}

    def index(self, name: object) -> int:
        return self._indices.setdefault(checked_name(name), len(self._indices))

    def index_of_field(self, field: object) -> int:
        """For a name or a class's number, which a table library may have saved as 1.0."""
        return self.index(re.sub(r"^(\d+)\.0*$", r"\1", checked_name(field)))

    def declare(self, names: Iterable[object]) -> None:
        """These come first and in this order, whether or not they have objects."""
        for name in names:
            self.index(name)
            self._declared[str(name)] = None

    def split(self, records: list[Record], numbers_are_ids: bool = False) -> Split:
        others = self._indices.keys() - self._declared.keys()
        numbered = numbers_are_ids and not self._declared and all(map(_is_number, others))
        names = [*self._declared, *sorted(others, key=int if numbered else _alphabetical)]
        position = {name: index for index, name in enumerate(names)}
        categories = [Category(int(n) if numbered else position[n], n) for n in names]
        split = Split([], records, has_ids=numbered)
        regroup(split, categories, [position[name] for name in self._indices])
        return split


def _alphabetical(name: str) -> tuple[str, str]:
    return clean_name(name), name


def _is_number(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))


def regroup(split: Split, categories: list[Category], new_index: Sequence[int | None]) -> None:
    """Moves the objects of class i to class `new_index[i]`. None drops them."""
    split.categories = categories
    if list(new_index) == list(range(len(new_index))):
        return
    for record in split.records:
        record["annotations"] = [
            item | {"category_id": index}
            for item in record["annotations"]
            if (index := new_index[item["category_id"]]) is not None
        ]


class ClassChoice:
    """Applies DATASETS.RENAME_CLASSES and KEEP_CLASSES, and joins the spellings of a name."""

    def __init__(self, keep: Sequence[str], rename: Sequence[str], trained: list[Category]) -> None:
        self._keep = {_spelling_key(str(name)): name for name in keep}
        self._new_names = {}
        for rule in rename:
            old, _, new = map(clean_name, str(rule).rpartition("="))
            if not old or not new:
                raise UserError(f"DATASETS.RENAME_CLASSES has {rule!r}. Write each as old=new.")
            self._new_names[old] = new
        # A model that was trained to tell `Cat` from `cat` is scored on both.
        spellings = Counter(map(_spelling_key, {category.name for category in trained}))
        self._told_apart = {key for key, number in spellings.items() if number > 1}
        self._seen: dict[str, str] = {}

    def apply(self, split: Split, findings: Findings) -> None:
        uses = Counter(item["category_id"] for r in split.records for item in r["annotations"])
        by_key = {_spelling_key(old): new for old, new in self._new_names.items()}
        targets = {_spelling_key(new): new for new in self._new_names.values()}
        groups: dict[tuple[str, int], list[int]] = defaultdict(list)
        repeats: Counter[str] = Counter()
        for index, category in enumerate(split.categories):
            name = clean_name(category.name)
            new_name = self._new_names.get(name) or by_key.get(_spelling_key(name), name)
            key = _spelling_key(new_name)
            self._seen |= {_spelling_key(name): name, key: new_name}
            if self._keep and key not in self._keep:
                if uses[index]:
                    findings.notes["objects are not of DATASETS.KEEP_CLASSES"] += uses[index]
                continue
            # A file that has the very same name under two ids means two classes.
            repeats[category.name] += key not in targets
            namesake = max(repeats[category.name], 1)
            groups[new_name if key in self._told_apart else key, namesake].append(index)

        categories: list[Category] = []
        new_index: list[int | None] = [None] * len(split.categories)
        for (key, _), members in groups.items():
            commonest = split.categories[max(members, key=uses.__getitem__)]
            name = targets.get(key) or clean_name(commonest.name)
            if len(members) > 1 and key not in targets:
                findings.notes[f"other spellings were read as {name!r}"] += len(members) - 1
            for index in members:
                new_index[index] = len(categories)
            own_id = split.categories[members[0]].id if split.has_ids else len(categories)
            categories.append(commonest._replace(id=own_id, name=name))
        regroup(split, categories, new_index)

    def check_names(self) -> None:
        """Once every entry is read: a name that none of them has is mistyped."""
        for key, names in ("RENAME", self._new_names), ("KEEP", self._keep.values()):
            if unknown := [name for name in names if _spelling_key(str(name)) not in self._seen]:
                raise UserError(
                    f"DATASETS.{key}_CLASSES names {unknown[0]!r}, which the data does not have. "
                    f"Its classes are {list_names(self._seen.values())}."
                )


def _spelling_key(name: str) -> str:
    """Single letters keep their case: in text and in chess, `b` is not `B`."""
    name = clean_name(name)
    return name if len(name) == 1 else fold(unicodedata.normalize("NFKC", name))


def list_names(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def match_classes(wanted: Sequence[Category], known: Sequence[Category]) -> list[int | None]:
    """Each wanted class's index in `known`, by name. Namesakes pair by id, or else in order."""
    free: dict[str, list[int]] = {}
    for index, category in enumerate(known):
        free.setdefault(_plain(category.name), []).append(index)
    matches: list[int | None] = [None] * len(wanted)
    # "Cat" is "cat" only where nothing nearer is left.
    for fields in (("name", "id"), ("name",), ()):
        for position, category in enumerate(wanted):
            for index in free.get(_plain(category.name), []) if matches[position] is None else []:
                if all(getattr(known[index], f) == getattr(category, f) for f in fields):
                    matches[position] = index
                    free[_plain(category.name)].remove(index)
                    break
    return matches


def _plain(name: str) -> str:
    return _spelling_key(name).replace("_", " ")


def extend_classes(classes: list[Category], more: list[Category]) -> None:
    """Adds those that are new, under their own ids where these are free."""
    new = [c for c, index in zip(more, match_classes(more, classes), strict=True) if index is None]
    ids = _free_ids([category.id for category in new], {known.id for known in classes})
    classes += [category._replace(id=free) for category, free in zip(new, ids, strict=True)]


def own_ids(split: Split, classes: list[Category], in_file: set[int | str]) -> list[int | str]:
    """The split's id of each class. One that it lacks gets an id that is not `in_file`."""
    if not split.has_ids:
        return [category.id for category in classes]
    indices = match_classes(classes, split.categories)
    lacking = [c.id for c, index in zip(classes, indices, strict=True) if index is None]
    spare = iter(_free_ids(lacking, in_file))
    return [next(spare) if index is None else split.categories[index].id for index in indices]


def _free_ids(wanted: list[int | str], taken: set[int | str]) -> list[int | str]:
    numbers = [int(own) for own in (*wanted, *taken) if str(own).isdecimal()]
    spare = count(max(numbers, default=-1) + 1)
    spelled = set(map(str, taken))  # 7 and "7" are one id
    return [next(spare) if str(own) in spelled else own for own in wanted]
