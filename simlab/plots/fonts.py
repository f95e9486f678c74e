"""The fonts of the figures, and the characters that they lack."""

from functools import cache

import matplotlib
from matplotlib import font_manager

from simlab.errors import warn

_SHIPPED = ("STIXGeneral", "DejaVu Sans")  # both come with matplotlib; the first sets like a paper's Times
# Those two have no Chinese, Japanese or Korean. These do, and each is usual on macOS, Windows or Linux.
_CJK = (
    "Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Droid Sans Fallback", "WenQuanYi Zen Hei",
    "NanumGothic", "PingFang SC", "Hiragino Sans", "Apple SD Gothic Neo", "Noto Sans CJK SC", "Noto Sans CJK JP",
    "Source Han Sans SC",
)  # fmt: skip


@cache
def families() -> list[str]:
    """Each character is set in the first of these that has it."""
    installed = set(font_manager.get_font_names())
    return [*_SHIPPED, *(name for name in _CJK if name in installed)]


def check_characters(text: str) -> None:
    """Warn if some of the text would be drawn as boxes."""
    if text.isascii():
        return
    paths = (font_manager.findfont(font_manager.FontProperties([name])) for name in families())
    fonts = [font_manager.get_font(path) for path in paths]
    if not all(any(font.get_char_index(ord(char)) for font in fonts) for char in text):
        warn(
            f"No installed font that simlab knows has all the characters of '{text}', so a figure shows boxes for "
            "some. Use another name, or for Chinese, Japanese or Korean install Noto Sans CJK and delete the font "
            f"list in {matplotlib.get_cachedir()}."
        )
