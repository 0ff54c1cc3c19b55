"""Parsing a column of text under every format that it might have, such as both decimal marks."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas
from pandas import Series

CellParser = Callable[[str], float]  # It raises `ValueError` for text in another format.

_MISSING_VALUE_TEXTS = (
    *("", "-", "--", "---", "?", "na", "n/a", "n.a.", "<na>", "nat", "null", "none", "missing"),
    *("nan", "-nan", "+nan", "nan(ind)", "-nan(ind)", "1.#qnan", "-1.#ind", "\u2013", "\u2014"),
    *("#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"),
)


class ColumnParser:
    """An accumulator of a column's chunks, which keeps the formats that fit every cell so far.

    Args:
        name: The column's name, for error messages.
        cell_parsers: The parser of each candidate format.
        missing_texts: Further texts that mark a missing value.
        error_template: The end of the message for a cell that no format fits.
    """

    def __init__(
        self,
        name: str,
        cell_parsers: Mapping[str, CellParser],
        missing_texts: Iterable[str],
        error_template: str,
    ) -> None:
        self.name, self._cell_parsers, self._error_template = name, cell_parsers, error_template
        self._missing_texts = {x.strip().lower() for x in (*_MISSING_VALUE_TEXTS, *missing_texts)}
        self._chunks: dict[str, list[np.ndarray]] = {key: [np.empty(0)] for key in cell_parsers}
        self.ambiguous_cell: tuple[int, str] | None = None  # The first that formats disagree on.

    def add_chunk(self, cells: Series) -> None:
        """Parse strings that are indexed by line number, or raise `ValueError` if none can be."""
        codes, unique_texts = pandas.factorize(cells.to_numpy())
        texts = [text.strip() for text in unique_texts.tolist()]

        def find_cell(code: int) -> tuple[int, str]:
            return cells.index[np.argmax(codes == code)], texts[code]

        unique_values, failed_codes = [], []
        for key in list(self._chunks):
            values = self._parse_until_invalid(self._cell_parsers[key], texts)
            if len(values) < len(texts):
                failed_codes.append(len(values))
                del self._chunks[key]
            else:
                unique_values.append(values)
                self._chunks[key].append(values[codes])
        if not self._chunks:
            line_number, text = find_cell(max(failed_codes))
            raise ValueError(
                f"line {line_number}, column {self.name!r}: {text[:60]!r} {self._error_template}"
            )
        if not self.ambiguous_cell:
            for code in np.flatnonzero(np.ptp(unique_values, axis=0) > 0)[:1]:
                self.ambiguous_cell = find_cell(int(code))

    def _parse_until_invalid(self, parse_cell: CellParser, texts: Iterable[str]) -> np.ndarray:
        values = []
        try:
            for text in texts:
                values.append(math.nan if text.lower() in self._missing_texts else parse_cell(text))
        except ValueError:
            pass
        return np.array(values, float)

    @property
    def formats(self) -> list[str]:
        """The formats that fit every cell."""
        return list(self._chunks)

    def get_values(self, key: str) -> np.ndarray:
        """Return the column in the format `key`, with NaN for missing values."""
        return np.concatenate(self._chunks[key])

    def describe_ambiguity(self) -> str:
        assert self.ambiguous_cell
        line_number, text = self.ambiguous_cell
        return f"line {line_number}, column {self.name!r}: {text!r} is ambiguous"
