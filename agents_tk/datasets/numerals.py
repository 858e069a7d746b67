"""Numbers as people and spreadsheets write them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_GAPS = "", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?"
# As `plain` finds them, without lowering every cell.
_SPELT_GAPS = pa.array(sorted({"NaN", "None", *_GAPS, *map(str.upper, _GAPS)}))
_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$|^[+-]?inf(inity)?$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{3}})+([{1}]\d*)?$"
# Each shows its mark to be the decimal one: `1.234` alone could be over a thousand.
_PROOF = (
    r"^[+-]?(0?[{0}]\d+|\d+[{0}](\d{{1,2}}|\d{{4,}})|\d{{4,}}[{0}]\d+"
    r"|[\d{1}]+[{1}]\d{{3}}[{0}]\d+)(e.*)?$"
)
_OTHER = {".": ",", ",": "."}
PADDED = r"^[+-]?0\d"
LOOKS_LIKE_A_NUMBER = (
    r"^[+\-−(\p{Sc} ]*[.,]?\d[\d.,'’ \x{a0}\x{202f}]*([eE][+-]?\d+)?[ \x{a0}]*[%)\p{Sc}]?$"  # noqa: RUF001
)
LOOKS_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?:\d\d:\d\d"
    r"|\d\d?\.?[ -]\p{L}{3,}\.?[ -]\d{2,4}|\p{L}{3,}\.? \d\d?,? \d{4})([T ,].*)?$"
)


def matching(texts: Any, pattern: str) -> np.ndarray:
    """Returns which texts a regular expression is found in."""
    return np.asarray(pc.match_substring_regex(texts, pattern))


def gaps(texts: Any) -> np.ndarray:
    """Returns which texts stand for a missing number."""
    return np.asarray(pc.is_in(pc.utf8_lower(texts), pa.array(_GAPS)))


def plain(texts: Any, has_commas_free: bool) -> np.ndarray | None:
    """Returns the numbers, with NaN for gaps, if nothing in them needs a second look."""
    try:
        # A cast that fails takes long to, so a few cells go first.
        for part in (texts[:8], texts):
            numbers = pc.cast(pc.if_else(pc.is_in(part, _SPELT_GAPS), None, part), pa.float64())
    except pa.ArrowInvalid:
        return None
    values = numbers.to_numpy(zero_copy_only=False)
    # Only a whole number can have been a code with zeros in front.
    if (is_whole := values == np.floor(values)).any() and matching(
        texts.filter(is_whole), PADDED
    ).any():
        return None
    if has_commas_free and matching(texts, r"\.").any() and not proves(texts, "."):
        return None
    return values


def proves(texts: Any, mark: str) -> bool:
    """Whether any text can only be read with this decimal mark."""
    return bool(matching(_bare(texts), _PROOF.format(mark, _OTHER[mark])).any())


def ambiguous(texts: Any, has_commas_free: bool) -> np.ndarray:
    """Returns which texts are other numbers under another decimal mark."""
    return matching(_bare(texts), rf"^[+-]?[1-9]\d{{0,2}}[,{'.' * has_commas_free}]\d{{3}}$")


def currencies(texts: Any) -> Any:
    """Returns each text's currency sign, or null."""
    return pc.struct_field(pc.extract_regex(texts, r"(?P<sign>\p{Sc})"), 0)


def parse(texts: Any, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers, with NaN for gaps, and which texts are neither."""
    bare, other = _bare(texts), _OTHER[mark]
    is_grouped = pc.match_substring_regex(bare, _GROUPED.format(other, mark))
    bare = pc.if_else(is_grouped, pc.replace_substring(bare, other, ""), bare)
    is_mixed = matching(bare, f"[{other}]")
    bare = pc.replace_substring(bare, mark, ".")
    flag = pc.index_in(bare, pa.array(list(_FLAGS)))
    bare = pc.coalesce(pc.take(pa.array(list(_FLAGS.values())), flag), bare)
    is_number = matching(bare, _PLAIN) & ~is_mixed
    numbers = pc.cast(pc.if_else(is_number, bare, None), pa.float64()).to_numpy(
        zero_copy_only=False
    )
    return np.where(matching(texts, "%$"), numbers / 100, numbers), ~(is_number | gaps(texts))


def _bare(texts: Any) -> Any:
    """Leaves out currency and percent signs, and the spaces or apostrophes between thousands."""
    texts = pc.utf8_lower(texts)
    if not matching(texts, r"[^\w.,+-]").any():
        return texts
    for pattern, replacement in (
        (r"^\((.*)\)$", r"-\1"),
        (r"\x{2212}", "-"),
        (r"[ \x{a0}\x{202f}]*(\p{Sc}|%$)[ \x{a0}]*", ""),
        (r"[ '\x{2019}\x{a0}\x{202f}](\d{3})", r"\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
