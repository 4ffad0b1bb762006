"""The prefix cache: a radix tree over token ids, whose nodes may hold a slot that no step changes.

Such a slot has the pages of the tokens that lead to its node, and the recurrent states after them.
Pages serve any shorter prefix too. Recurrent states serve only their own, and are a checkpoint.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ggpy.llm.cache.allocator import SlotHandle

MOST_ENTRIES = 1024


class Prefix(NamedTuple):
    """A slot that a sequence can be forked from, at this length."""

    handle: SlotHandle
    length: int


@dataclass(eq=False)
class _Node:
    tokens: np.ndarray  # those after its parent's
    parent: "_Node | None"
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first token
    handle: SlotHandle | None = None  # every leaf has one


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class PrefixCache:
    def __init__(self, is_recurrent: bool) -> None:
        self._is_recurrent = is_recurrent
        self._root = _Node(np.empty(0, np.int32), None)
        self._entries: dict[_Node, list[int]] = {}  # with their pages; least recently used first
        self._page_references = collections.Counter[int]()

    def __len__(self) -> int:
        return len(self._entries)

    def own_pages(self, references: Sequence[int]) -> int:
        """How many pages nothing else refers to."""
        return sum(references[page] == count for page, count in self._page_references.items())

    def match(self, tokens: np.ndarray, shortest: int) -> tuple[Prefix | None, int]:
        """The longest prefix that it has, and where the tokens part from all that it has seen."""
        node, common, passed = self._descend(tokens)
        if not self._is_recurrent and common:
            passed = [(_first_entry(node), common)]
        if not passed or passed[-1][1] < shortest:
            return None, common
        node, length = passed[-1]
        self._touch(node)
        assert node.handle
        return Prefix(node.handle, length), common

    def insert(self, tokens: np.ndarray, handle: SlotHandle, pages: list[int]) -> None:
        """Keep the slot, unless another serves these tokens already."""
        node, common, passed = self._descend(tokens)
        if common == len(tokens):
            if not self._is_recurrent:
                return self._touch(_first_entry(node))
            if passed and passed[-1][1] == common:
                return self._touch(node)
        node = self._node_at(tokens)
        node.handle, self._entries[node] = handle, pages
        self._page_references.update(pages)
        for shorter, _ in () if self._is_recurrent else passed:
            self._remove(shorter)
        if len(self._entries) > MOST_ENTRIES:
            self.evict()
        return None

    def evict(self) -> None:
        self._remove(next(iter(self._entries)))

    def clear(self) -> None:
        while self._entries:
            self.evict()

    def _touch(self, node: _Node) -> None:
        self._entries[node] = self._entries.pop(node)

    def _descend(self, tokens: np.ndarray) -> tuple[_Node, int, list[tuple[_Node, int]]]:
        """The last node entered, the tokens matched, and the entries passed with their lengths."""
        node, common, passed = self._root, 0, []
        while common < len(tokens) and (child := node.children.get(tokens.item(common))):
            same = common_length(child.tokens, tokens[common:])
            node, common = child, common + same
            if same < len(node.tokens):
                break
            if node.handle:
                passed.append((node, common))
        return node, common, passed

    def _node_at(self, tokens: np.ndarray) -> _Node:
        """The node that ends with these tokens, which is added if there is none."""
        node = self._root
        while len(tokens):
            child = node.children.get(tokens.item(0)) or _adopted(node, _Node(tokens.copy(), node))
            same = common_length(child.tokens, tokens)
            if same < len(child.tokens):
                upper = _adopted(node, _Node(child.tokens[:same].copy(), node))
                child.tokens = child.tokens[same:]
                _adopted(upper, child)
                child = upper
            node, tokens = child, tokens[same:]
        return node

    def _remove(self, node: _Node) -> None:
        references = self._page_references
        for page in self._entries.pop(node):
            references[page] -= 1
            if not references[page]:
                del references[page]
        node.handle = None
        while node.parent and not node.handle and len(node.children) < 2:
            del node.parent.children[node.tokens.item(0)]
            for child in node.children.values():
                child.tokens = np.concatenate([node.tokens, child.tokens])
                _adopted(node.parent, child)
            node = node.parent


def _adopted(parent: _Node, child: _Node) -> _Node:
    child.parent, parent.children[child.tokens.item(0)] = parent, child
    return child


def _first_entry(node: _Node) -> _Node:
    while not node.handle:
        node = next(iter(node.children.values()))
    return node
