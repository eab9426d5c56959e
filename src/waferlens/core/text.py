"""Formatting shared by user-facing messages."""


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_page_name(name: str, page: int) -> str:
    """Append `page` to a file name. Pages are 0-based, as in results, and page 0 is omitted."""
    return f"{name}, page {page}" if page else name
