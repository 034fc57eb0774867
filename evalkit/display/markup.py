"""Jinja rendering and HTML escaping for notebook cards, widgets and the report."""

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from evalkit._utils.text import format_count, format_list, sanitize_text, truncate_line
from evalkit._utils.units import format_duration, format_percent
from evalkit.display.text_diff import extract_excerpt, find_first_difference, render_word_diff

if TYPE_CHECKING:
    import jinja2

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
BASE_STYLE_TAG = f"<style>{(TEMPLATE_DIRECTORY / 'base.css').read_text('utf-8')}</style>"
# A case's badge has the CSS class `ek-<style>`. A standing that is not listed is gray.
_STYLES_BY_STANDING = {
    **dict.fromkeys(["broken", "new, failing", "now failing", "worse score"], "fail"),
    **dict.fromkeys(["errored", "flaky"], "error"),
    **dict.fromkeys(["fixed", "now passing"], "pass"),
}


def escape_html(value: object) -> Markup:
    """Convert a value to HTML text, with credentials redacted and control characters escaped.

    A `Markup` value is returned unchanged.
    """
    return value if isinstance(value, Markup) else Markup.escape(sanitize_text(str(value)))


def wrap_with_styles(html: str) -> str:
    """Wrap `html` in an element that the base styles are scoped to, and that MathJax ignores."""
    return f'{BASE_STYLE_TAG}<div class="ek tex2jax_ignore mathjax_ignore">{html}</div>'


def render_macro(template_name: str, macro_name: str, *args: Any) -> str:
    """Call a macro of a file in templates/, and return its HTML wrapped with the base styles."""
    module = get_jinja_environment().get_template(template_name).module
    return wrap_with_styles(getattr(module, macro_name)(*args))


def truncate_with_count(text: str | None, max_chars: int = 400) -> str:
    """Truncate `text` to `max_chars`, and append the number of omitted characters, if any."""
    text = text or ""
    if len(text) <= max_chars:
        return text
    return f"{text[:max_chars]}… [{len(text) - max_chars:,} more characters]"


def _prevent_hyphen_breaks(text: str) -> Markup:
    """Escape `text`, and prevent line breaks inside hyphenated words, such as the id refund-42."""
    html = str(escape_html(text))
    return Markup(re.sub(r"\b\w+(?:-\w+)+[,.]?", r'<span class="ek-whole">\g<0></span>', html))


def add_inline_styles(html: str) -> str:
    """Copy the rules of untrusted.css into the `style` attributes of `render_macro`'s output.

    JupyterLab removes the style sheets of an untrusted notebook, but keeps `style` attributes.
    HTML from any other source is returned unchanged.
    """
    if not html.startswith(BASE_STYLE_TAG):
        return html
    markup, script_tag, script = html.partition("<script>")
    return re.sub(r"<(\w+)([^<>]*)>", _add_style_attribute, markup) + script_tag + script


def _add_style_attribute(start_tag: re.Match[str]) -> str:
    """Return a start tag with the inline styles that apply to its tag name and its classes."""
    tag_name, attributes = start_tag.groups()
    selectors = [tag_name]
    if class_attribute := re.search(r'class="([^"]*)"', attributes):
        selectors += [f".{class_name}" for class_name in class_attribute[1].split()]
    styles = _load_inline_styles()
    style = ";".join(styles[selector] for selector in selectors if selector in styles)
    return f'<{tag_name} style="{style}"{attributes}>' if style else start_tag[0]


@functools.cache
def _load_inline_styles() -> dict[str, str]:
    """Parse untrusted.css, which has one rule per line, into declarations by selector."""
    style_sheet = (TEMPLATE_DIRECTORY / "untrusted.css").read_text("utf-8")
    return {
        selector: declarations
        for selectors, declarations in re.findall(r"(?m)^(\S.*) \{ (.*) \}$", style_sheet)
        for selector in selectors.split(", ")
    }


@functools.cache
def get_jinja_environment() -> "jinja2.Environment":
    """Return the shared Jinja environment, which passes every output value to `escape_html`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        finalize=escape_html,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "extract_excerpt": extract_excerpt,
        "format_count": format_count,
        "format_duration": format_duration,
        "format_list": format_list,
        "format_percent": format_percent,
        "prevent_hyphen_breaks": _prevent_hyphen_breaks,
        "truncate_line": truncate_line,
        "truncate_with_count": truncate_with_count,
    }
    environment.globals |= {
        "find_first_difference": find_first_difference,
        "render_word_diff": render_word_diff,
        "STYLES_BY_STANDING": _STYLES_BY_STANDING,
    }
    return environment
