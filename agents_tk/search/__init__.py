"""Batched tree search, compiled."""

from agents_tk.search.tree_search import SearchResult, TreeSearch

__all__ = ["SearchResult", "TreeSearch"]
