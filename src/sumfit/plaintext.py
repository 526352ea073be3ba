"""Text for terminals and logs. Users' text stays text: never markup or control codes."""

import unicodedata
from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def printable(value: object) -> str:
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in {"Cc", "Cs"} else char
        for char in str(value)
    )


def aligned(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Columns after the first ``left`` are aligned right. Nothing is cut or wrapped."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in [*([header] if header else []), *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < left else gap + cell

    return "\n".join("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)
