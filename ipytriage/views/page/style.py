"""How the report looks.

An untrusted notebook loses `<style>` elements and `var()` colours, so each role carries a literal inline
style that suits light and dark pages alike: inherited text, translucent grounds and mid-tones.
The style sheet only refines that where it is allowed.
"""

_MONO = "font-family:Menlo,Consolas,monospace;font-size:12px"
_RULE = "1px solid rgba(128,128,128,0.28)"
_WRAP = "white-space:pre-wrap;overflow-wrap:break-word"
_CHIP = "display:inline-block;padding:0 8px;margin:2px 6px 2px 0;border-radius:10px;font-size:11px"
_BANNER = "padding:10px 14px;border-radius:6px;border-left:4px solid"
_BUTTON = f"padding:3px 12px;margin:0 6px 0 0;border:{_RULE};border-radius:5px;font-size:12px;cursor:pointer"


def _tint(rgb: str, opacity: float) -> str:
    return f"background-color:rgba({rgb},{opacity})"


_RED, _AMBER, _GREEN, _BLUE, _GREY = "229,72,77", "217,140,20", "31,157,107", "59,130,246", "128,128,128"

ROLES = {
    "report": "max-width:920px;font-size:13px;line-height:1.5;overflow-wrap:break-word;text-align:left",
    "alarm": f"{_BANNER} rgb({_RED});{_tint(_RED, 0.09)}",
    "caution": f"{_BANNER} rgb({_AMBER});{_tint(_AMBER, 0.1)}",
    "calm": f"{_BANNER} rgb({_GREEN});{_tint(_GREEN, 0.09)}",
    "headline": "font-size:16px;font-weight:600;line-height:1.35",
    "notice": f"margin:6px 0;padding:4px 10px;border-left:3px solid rgb({_AMBER});{_tint(_AMBER, 0.1)}",
    "label": "margin:14px 0 4px;font-size:11px;font-weight:600;letter-spacing:1px;"
    "text-transform:uppercase;opacity:0.7",
    "title": "font-weight:600;font-size:14px;margin-right:8px",
    "strong": "font-weight:600;margin-right:8px",
    "muted": "opacity:0.72",
    "link": "color:inherit;text-decoration:underline;overflow-wrap:anywhere",
    "paragraph": "margin:4px 0",
    "list": "margin:4px 0;padding-left:20px",
    "chip": f"{_CHIP};{_tint(_GREY, 0.18)}",
    "chip-red": f"{_CHIP};{_tint(_RED, 0.22)}",
    "chip-amber": f"{_CHIP};{_tint(_AMBER, 0.24)}",
    "chip-green": f"{_CHIP};{_tint(_GREEN, 0.24)}",
    "mono": _MONO,
    "inline": f"{_MONO};padding:1px 4px;border-radius:3px;{_tint(_GREY, 0.14)}",
    "message": f"{_MONO};{_WRAP};margin-top:6px",
    "code": f"{_MONO};margin:6px 0;padding:6px 0;border-radius:5px;overflow-x:auto;{_tint(_GREY, 0.08)}",
    "block": f"{_MONO};{_WRAP};margin:6px 0;padding:6px 10px;border-radius:5px;max-height:340px;"
    f"overflow-y:auto;{_tint(_GREY, 0.08)}",
    "line": "display:flex",
    "line-current": f"display:flex;{_tint(_RED, 0.16)}",
    "line-added": f"display:flex;{_tint(_GREEN, 0.17)}",
    "line-removed": f"display:flex;{_tint(_RED, 0.14)}",
    "gutter": "min-width:30px;padding-right:10px;text-align:right;opacity:0.6",
    "source": f"{_WRAP};min-width:0",
    "keyword": "color:#a05fd8",
    "string": "color:#1f9160",
    "number": "color:#b8730a",
    "call": "color:#3b7de0",
    "comment": "color:#7d8590",
    "workaround": f"margin:6px 0;padding:8px 12px;border:{_RULE};border-radius:6px",
    "buttons": "margin-top:6px",
    # These do nothing without the JupyterLab extension, whose own style sheet reveals them.
    "primary": f"display:none;{_BUTTON};color:#fff;background-color:#2563eb",
    "button": f"display:none;{_BUTTON};color:inherit;{_tint(_GREY, 0.1)}",
    "section": f"margin-top:8px;padding-top:8px;border-top:{_RULE}",
    "summary": "display:list-item;cursor:pointer",
    "thread": "margin:4px 0",
    "frames": f"margin:4px 0 8px 4px;padding-left:12px;border-left:{_RULE}",
    "frame": "padding:1px 0",
    "leaf": "padding:1px 0 1px 14px",
    "mine": f"margin:4px 0 4px -6px;padding:3px 6px;border-radius:5px;{_tint(_BLUE, 0.08)}",
    "pair": "display:flex;flex-wrap:wrap",
    "name": f"{_MONO};min-width:110px;padding-right:12px;opacity:0.72",
    "value": f"{_MONO};min-width:0",
    "plot": "display:block;width:760px;max-width:100%;margin:6px 0",
    "sketch": "display:block;width:380px;max-width:100%;height:36px;margin:6px 0",
    "track": f"display:inline-block;width:120px;height:6px;margin:0 8px 1px;border-radius:3px;"
    f"{_tint(_GREY, 0.25)}",
    "level": f"display:block;height:6px;border-radius:3px;{_tint(_BLUE, 1)}",
}

_ON_DARK = {"keyword": "#d2a8ff", "string": "#7ee0a8", "number": "#f2b866", "call": "#79b8ff"}
_ON_LIGHT = {"keyword": "#8036c4", "string": "#0f7048", "number": "#945800", "call": "#1a5cc0"}
_THEMES = {
    ":is([data-jp-theme-light=false],.vscode-dark)": _ON_DARK,
    ":is([data-jp-theme-light=true],.vscode-light)": _ON_LIGHT,
}

# Without our extension, JupyterLab would follow a reopened report with an error about its widget.
DEAD_CONTROLS = (
    '.jp-OutputArea-child:has(.ipt-report[class*="ipt-saved-"])+.jp-OutputArea-child'
    ">.lm-Panel.jupyter-widgets:not(:has(*)){display:none}"
)

STYLE_SHEET = (
    ".ipt-report summary:hover{background:rgba(128,128,128,.1);border-radius:4px}"
    ".ipt-report :is(summary,button):focus-visible{outline:2px solid #3b82f6;outline-offset:1px}"
    ".ipt-report button:hover{filter:brightness(1.15)}"
    ".ipt-gutter{user-select:none}.ipt-snippet{user-select:all}"
) + "".join(
    f"{theme} .ipt-{role}{{color:{color}!important}}"
    for theme, colors in _THEMES.items()
    for role, color in colors.items()
)
