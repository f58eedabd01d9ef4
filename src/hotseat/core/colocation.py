"""Colocation rules: which models may be resident together, regardless of their sizes."""

from collections.abc import Iterable, Mapping
from functools import cache

from msgspec import Struct

# Residents that satisfy the matrix leave few compatible sets. The limit keeps others, as after a reload, from taking
# exponential time. It only drops alternatives, so every result is still an allowed set.
MAX_COMPATIBLE_SETS = 64


class ModelGroup(Struct, frozen=True):
    name: str = "(default)"
    swap: bool = True  # only one member is resident at a time
    exclusive: bool = True  # loading a member evicts the other groups
    persistent: bool = False  # other groups never evict it


class GroupRules(Struct, frozen=True):
    """llama-swap's groups. With no arguments: one model at a time."""

    groups_by_model: Mapping[str, ModelGroup] = {}
    default_group: ModelGroup = ModelGroup()

    def get_compatible_sets(self, model: str, residents: frozenset[str]) -> Iterable[frozenset[str]]:
        model_group = self.groups_by_model.get(model, self.default_group)

        def is_compatible(resident: str) -> bool:
            group = self.groups_by_model.get(resident, self.default_group)
            if group == model_group:
                return resident == model or not group.swap
            return group.persistent or not model_group.exclusive

        return (frozenset(filter(is_compatible, residents)),)


class MatrixTerm(Struct, frozen=True):
    """A node of a matrix expression: one model, or the `&` or `|` of earlier terms."""

    models: frozenset[str]  # every model in its subtree
    operands: tuple[int, ...] = ()  # indices in `MatrixRules.terms`
    is_conjunction: bool = False


class MatrixRules(Struct, frozen=True):
    """llama-swap's matrix: any subset of a set may be resident together, and a model in no set is resident alone.

    An expression may denote billions of sets, so it is never expanded: it is evaluated for the residents only.
    """

    terms: tuple[MatrixTerm, ...]
    root_indices: tuple[int, ...]  # the term of each named set

    def get_compatible_sets(self, model: str, residents: frozenset[str]) -> Iterable[frozenset[str]]:
        relevant = residents | {model}

        def select_maximal(sets: Iterable[frozenset[str]]) -> list[frozenset[str]]:
            maximal: list[frozenset[str]] = []
            for members in sorted(dict.fromkeys(sets), key=lambda members: (model not in members, -len(members))):
                if len(maximal) < MAX_COMPATIBLE_SETS and not any(members <= other for other in maximal):
                    maximal.append(members)
            return maximal

        @cache
        def evaluate_term(index: int) -> list[frozenset[str]]:
            term = self.terms[index]
            if not term.operands:
                return [term.models]
            indices = (operand for operand in term.operands if not relevant.isdisjoint(self.terms[operand].models))
            operands = [evaluate_term(operand) for operand in indices]
            if not term.is_conjunction:
                return select_maximal(members for operand in operands for members in operand)
            product = operands[0]
            for operand in operands[1:]:
                product = select_maximal(left | right for left in product for right in operand)
            return product

        roots = (index for index in self.root_indices if model in self.terms[index].models)
        allowed = select_maximal(members for root in roots for members in evaluate_term(root) if model in members)
        return [members & residents for members in allowed] or [residents & {model}]
