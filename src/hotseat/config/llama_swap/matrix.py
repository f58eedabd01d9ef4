"""Compiles matrix expressions: names, `&`, `|` (lower precedence), parentheses and `+otherSet` references."""

import re
from collections.abc import Mapping

from hotseat.config.text import format_suggestion
from hotseat.core import MatrixRules, MatrixTerm

MAX_DEPTH = 100

_TOKEN = re.compile(r"[&|()]|[^\s&|()]+")
_END_TOKEN = ""


class MatrixExpressionError(Exception):
    def __init__(self, set_name: str, message: str) -> None:
        super().__init__(message)
        self.set_name = set_name


def compile_matrix(expressions: Mapping[str, str], ids_by_name: Mapping[str, str]) -> MatrixRules:
    compiler = _MatrixCompiler(expressions, ids_by_name)
    root_indices = tuple(map(compiler.compile_set, expressions))
    return MatrixRules(tuple(compiler.terms), root_indices)


class _MatrixCompiler:
    """A recursive descent parser. Its methods return an index in `terms`, and pop their tokens from a reversed list."""

    def __init__(self, expressions: Mapping[str, str], ids_by_name: Mapping[str, str]) -> None:
        self.terms: list[MatrixTerm] = []
        self._expressions = expressions
        self._ids_by_name = ids_by_name
        self._term_indices: dict[MatrixTerm, int] = {}
        self._term_heights: list[int] = []
        self._root_indices: dict[str, int] = {}
        self._set_stack: list[str] = []  # the sets being compiled, outermost first
        self._nesting_depth = 0

    def compile_set(self, name: str) -> int:
        if name in self._set_stack:
            cycle = " -> ".join([*self._set_stack, name])
            raise self._build_error(f"the set references form a cycle: {cycle}. Remove one of them.")
        if name not in self._root_indices:
            self._set_stack.append(name)
            tokens = [_END_TOKEN, *reversed(_TOKEN.findall(self._expressions[name]))]
            self._root_indices[name] = self._parse_expression(tokens, _END_TOKEN)
            self._set_stack.pop()
        return self._root_indices[name]

    def _parse_expression(self, tokens: list[str], closing_token: str) -> int:
        if self._nesting_depth > MAX_DEPTH:
            raise self._build_error(
                f"parentheses and `+` references are nested too deeply. The limit is {MAX_DEPTH} levels."
            )
        self._nesting_depth += 1
        alternatives, operands = [], [self._parse_atom(tokens)]
        while (token := tokens.pop()) in ("&", "|"):
            if token == "|":
                alternatives.append(self._join_terms(operands, "&"))
                operands = []
            operands.append(self._parse_atom(tokens))
        if token != closing_token:
            raise self._build_error(
                f"expected `&` or `|` before {token!r}." if token else "a `(` is never closed. Add `)`."
            )
        self._nesting_depth -= 1
        return self._join_terms([*alternatives, self._join_terms(operands, "&")], "|")

    def _parse_atom(self, tokens: list[str]) -> int:
        token = tokens.pop()
        if token == "(":
            return self._parse_expression(tokens, ")")
        if token in (_END_TOKEN, "&", "|", ")"):
            raise self._build_error(f"expected a model's name {f'before `{token}`' if token else 'at the end'}.")
        if token.startswith("+"):
            if (name := token[1:]) not in self._expressions:
                raise self._build_error(f"no set is named {name!r}.{format_suggestion(name, self._expressions)}")
            return self.compile_set(name)
        if token not in self._ids_by_name:
            raise self._build_error(f"no model or var is named {token!r}.{format_suggestion(token, self._ids_by_name)}")
        return self._intern_term(MatrixTerm(frozenset([self._ids_by_name[token]])))

    def _join_terms(self, operands: list[int], operator: str) -> int:
        if len(operands) == 1:
            return operands[0]
        models = frozenset[str]().union(*(self.terms[operand].models for operand in operands))
        return self._intern_term(MatrixTerm(models, tuple(operands), is_conjunction=operator == "&"))

    def _intern_term(self, term: MatrixTerm) -> int:
        if term not in self._term_indices:
            height = 1 + max((self._term_heights[operand] for operand in term.operands), default=0)
            if height > MAX_DEPTH:
                raise self._build_error(f"operators are nested over {MAX_DEPTH} levels deep. Flatten the expression.")
            self._term_indices[term] = len(self.terms)
            self.terms.append(term)
            self._term_heights.append(height)
        return self._term_indices[term]

    def _build_error(self, message: str) -> MatrixExpressionError:
        return MatrixExpressionError(self._set_stack[-1], message)
